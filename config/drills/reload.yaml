# The buckets change size while the job runs.
job:
  steps: 60
  trainer: {hidden: [16, 16]}
  workers: {count: 3}
faults:
  - {at: {step: 10}, do: reload, set: reducer.bucket_size=1KiB}
expect: {recovery: 10s, steps_lost: 0}
