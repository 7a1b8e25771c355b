# A host is cut off from everyone for longer than the lease, and then the network heals.
job:
  steps: 60
  trainer: {hidden: [16, 16]}
  hosts: 3
  workers: {count: 1}
  membership: {lease: 300ms}
  reducer: {chunk_size: 1KiB} # so that every link carries gradients
faults:
  - {at: {step: 10, phase: reduce}, do: partition, target: host-2, for: 800ms}
expect: {recovery: 10s, steps_lost: 0}
