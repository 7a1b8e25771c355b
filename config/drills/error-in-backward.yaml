# Backward fails after some buckets have left, and the group is swapped. A reducer that carries its
# count of ready buckets into the next group hangs here, or sums stale gradients.
job:
  steps: 60
  trainer: {hidden: [16, 16]}
  workers: {count: 3}
  reducer: {bucket_size: 0}
faults:
  - {at: {step: 10, phase: backward, bucket: 2}, do: error, target: worker}
expect: {recovery: 10s, steps_lost: 0}
