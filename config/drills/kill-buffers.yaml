# The buffers service is killed in the middle of a step, with some shares' statistics merged.
job:
  steps: 60
  trainer: {hidden: [16, 16]}
  workers: {count: 3}
  buffers: [{match: "*.running_*", policy: mean}]
faults:
  - {at: {step: 10, phase: reduce}, do: kill, target: buffers}
expect: {recovery: 10s, steps_lost: 0}
