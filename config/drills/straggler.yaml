# One worker is slow for a while. That costs time, and nothing else.
job:
  steps: 60
  trainer: {hidden: [16, 16]}
  workers: {count: 3}
faults:
  - {at: {step: 10}, do: slow, target: worker, by: 20ms, for: 200ms}
expect: {recovery: 10s, steps_lost: 0}
