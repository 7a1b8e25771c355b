# Rank 0 dies in backward, and later membership at a commit. A drill skips its checks of the digest
# and the samples for a script that loads its own data.
job:
  workers: {count: 2}
faults:
  - {at: {step: 10, phase: backward}, do: kill, target: worker-0-0}
  - {at: {step: 30, phase: commit}, do: kill, target: membership}
expect: {steps_lost: 0, recovery: 10s}
