# Membership is killed after it has written a commit and before it has told anyone. Its replacement
# must honour that line.
job:
  steps: 60
  trainer: {hidden: [16, 16]}
  workers: {count: 3}
faults:
  - {at: {step: 10, phase: commit}, do: kill, target: membership}
expect: {recovery: 10s, steps_lost: 0}
