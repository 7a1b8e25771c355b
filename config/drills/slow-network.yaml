# All that a host sends and receives arrives late.
job:
  steps: 60
  trainer: {hidden: [16, 16]}
  hosts: 2
  workers: {count: 2}
faults:
  - {at: {step: 10}, do: delay, target: host-1, by: 10ms, for: 300ms}
expect: {recovery: 10s, steps_lost: 0}
