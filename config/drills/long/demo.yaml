# `make demo`: trains on Fashion-MNIST, kills a worker halfway, and gets the same bits.
job: ../../job.yaml
faults:
  - {at: {step: 470, phase: backward}, do: kill, target: worker}
expect:
  recovery: 5s
  steps_lost: 0
  at_least: {accuracy: 0.88}
