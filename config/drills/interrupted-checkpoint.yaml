# The reducer that writes a checkpoint is killed before the file is in place.
job:
  steps: 60
  trainer: {hidden: [16, 16]}
  workers: {count: 3}
  checkpoint: {every: 10}
faults:
  - {at: {step: 10, phase: checkpoint}, do: kill, target: reducer}
expect: {recovery: 10s, steps_lost: 0}
