# A new host joins the running job, and one of the first two drains and leaves.
job:
  steps: 60
  trainer: {hidden: [16, 16]}
  hosts: 2
  workers: {count: 2}
faults:
  - {at: {step: 5}, do: join}
  - {at: {step: 10}, do: leave, target: host-1}
expect: {recovery: 10s, steps_lost: 0}
