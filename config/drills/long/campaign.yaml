# Ten minutes of random faults. A failure is shrunk to minimal.yaml in the drill's directory.
job:
  steps: 80
  hosts: 2
  workers: {count: 2}
  trainer: {hidden: [16, 16]}
  membership: {lease: 300ms, stall: 500ms}
  reducer: {bucket_size: 1KiB, chunk_size: 1KiB}
  checkpoint: {every: 10}
  buffers: [{match: "*.running_*", policy: mean}]
random: {seed: 1, budget: 10m}
deadline: 1m # of each round
