# A worker is killed while its gradients are being reduced. The others take over its shares, and its
# replacement fetches the state from one of them.
job:
  steps: 60
  trainer: {hidden: [16, 16]}
  workers: {count: 3}
  reducer: {bucket_size: 0}
faults:
  - {at: {step: 10, phase: reduce, bucket: 2}, do: kill, target: worker}
expect: {recovery: 10s, steps_lost: 0}
