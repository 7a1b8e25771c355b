# A worker is frozen for longer than the lease. It is evicted, wakes with an old state, and rejoins.
job:
  steps: 60
  trainer: {hidden: [16, 16]}
  workers: {count: 3}
  membership: {lease: 300ms}
faults:
  - {at: {step: 10, phase: backward}, do: freeze, target: worker, for: 700ms}
expect: {recovery: 10s, steps_lost: 0}
