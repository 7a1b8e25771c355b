# The job that Compose and Kubernetes give to every container. Edit it while the job runs, and its
# live settings apply at the next step.
name: fashion-mnist
seed: 7
epochs: 8

hosts: 3 # only if one container runs the whole job
membership:
  expected_hosts: 3 # the first step waits for these; hosts may join and leave afterwards
workers:
  count: 1 # on each host
  start_timeout: 2m # also how long a host waits for membership

network:
  listen: 0.0.0.0
  port: 7400
  secret_file: /run/secrets/reknit/secret
http:
  listen: 0.0.0.0
  port: 7401

batch:
  size: 512
  shares: 8
buffers:
  - {match: "*.running_*", policy: mean}
checkpoint:
  every: 200

trainer:
  data: /usr/share/datasets/fashion-mnist
  hidden: [128, 128]
  dropout: 0.05
  learning_rate: 0.005
  decay: true
