# Nothing that one host sends reaches another, while the way back is open. Membership hears both.
job:
  steps: 60
  trainer: {hidden: [16, 16]}
  hosts: 3
  workers: {count: 1}
  membership: {lease: 300ms}
  reducer: {chunk_size: 1KiB} # so that every link carries gradients
faults:
  - {at: {step: 10}, do: partition, target: host-1, peer: host-2, direction: out, for: 800ms}
expect: {recovery: 10s, steps_lost: 0}
