# Every process is killed at once, and the job is started again from its directory.
job:
  steps: 60
  trainer: {hidden: [16, 16]}
  workers: {count: 3}
  checkpoint: {every: 10}
  membership: {lease: 300ms}
faults:
  - {at: {step: 25, phase: commit}, do: kill_all}
expect: {recovery: 20s, steps_lost: 15}
