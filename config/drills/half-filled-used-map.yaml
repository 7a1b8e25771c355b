# The group is swapped while a worker is halfway through backward, so its map of used parameters is
# half filled. A reducer that keeps that map takes absent gradients for present ones, or the
# reverse.
job:
  steps: 60
  trainer: {hidden: [16, 16]}
  workers: {count: 3}
  reducer: {bucket_size: 0}
faults:
  - {at: {step: 10, phase: backward, bucket: 3}, do: hang, target: worker, for: 200ms}
  - {at: {step: 10, phase: backward, bucket: 3}, do: kill, target: reducer}
expect: {recovery: 10s, steps_lost: 0}
