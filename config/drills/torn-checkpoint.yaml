# Everything dies, and the newest checkpoint is found cut in half. The job must set it aside and
# resume from the one before.
job:
  steps: 60
  trainer: {hidden: [16, 16]}
  workers: {count: 3}
  checkpoint: {every: 10}
  membership: {lease: 300ms}
faults:
  - {at: {step: 35, phase: commit}, do: tear_checkpoint}
expect: {recovery: 20s, steps_lost: 25}
