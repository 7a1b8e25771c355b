# A reducer is killed when its workers hold the step's result and membership has not heard so.
job:
  steps: 60
  trainer: {hidden: [16, 16]}
  workers: {count: 3}
faults:
  - {at: {step: 10, phase: prepared}, do: kill, target: reducer}
expect: {recovery: 10s, steps_lost: 0}
