# A whole host is killed between a commit and its update.
job:
  steps: 60
  trainer: {hidden: [16, 16]}
  hosts: 2
  workers: {count: 2}
faults:
  - {at: {step: 10, phase: update}, do: kill, target: host-1}
expect: {recovery: 10s, steps_lost: 0}
