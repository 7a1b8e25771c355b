# Every connection of a host is reset in the middle of a reduction, and later those of membership.
job:
  steps: 60
  trainer: {hidden: [16, 16]}
  hosts: 2
  workers: {count: 2}
faults:
  - {at: {step: 10, phase: reduce}, do: reset, target: host-1}
  - {at: {step: 20, phase: prepared}, do: reset, target: membership}
expect: {recovery: 10s, steps_lost: 0}
