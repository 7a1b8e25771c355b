# A trainer hangs while its library goes on sending heartbeats, so only membership.stall can tell.
job:
  steps: 60
  trainer: {hidden: [16, 16]}
  workers: {count: 3}
  membership: {lease: 300ms, stall: 400ms}
faults:
  - {at: {step: 10, phase: forward}, do: hang, target: worker, for: 900ms}
expect: {recovery: 10s, steps_lost: 0}
