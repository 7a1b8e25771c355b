# A worker is killed, and so are its next three replacements as they start.
job:
  steps: 60
  trainer: {hidden: [16, 16]}
  workers: {count: 3}
faults:
  - {at: {step: 10}, do: crash_loop, target: worker, lives: 4}
expect: {recovery: 10s, steps_lost: 0}
