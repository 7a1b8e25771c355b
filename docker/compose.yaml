# `make compose` makes the secret and trains Fashion-MNIST. Every container exits 0 when the job has
# finished, and the same command resumes one that was stopped.
name: reknit

x-container: &container
  build:
    context: ..
    dockerfile: docker/Dockerfile
    target: fashion-mnist
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: on-failure:10
  stop_grace_period: 2m # for the step in progress and a checkpoint
  secrets:
    - {source: secret, target: /run/secrets/reknit/secret}
  # The folder, because an editor that replaces the file would leave a mounted file behind.
  volumes:
    - &job ./job:/etc/reknit:ro

services:
  membership:
    <<: *container
    command: run /etc/reknit/job.yaml --dir run --only membership --watch
    volumes:
      - *job
      - run:/var/lib/reknit
    ports: ["127.0.0.1:7401:7401"]

  buffers:
    <<: *container
    command: run /etc/reknit/job.yaml --dir run --only buffers --join membership:7400

  # Each has a nameless volume of its own for its logs. A trainer of your own goes after `--`.
  host:
    <<: *container
    command: run /etc/reknit/job.yaml --dir run --only host --join membership:7400
    tmpfs: [/tmp]
    deploy:
      replicas: 3

volumes:
  run:

secrets:
  secret:
    file: secret/secret
