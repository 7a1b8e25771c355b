# A worker gets SIGTERM and a grace period, as from a scheduler that wants its machine back.
job:
  steps: 60
  trainer: {hidden: [16, 16]}
  workers: {count: 3}
faults:
  - {at: {step: 10, phase: backward}, do: terminate, target: worker, grace: 5s}
expect: {recovery: 10s, steps_lost: 0}
