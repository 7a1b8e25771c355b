# A worker is killed, and membership is killed in the middle of the swap that follows.
job:
  steps: 60
  trainer: {hidden: [16, 16]}
  workers: {count: 3}
faults:
  - {at: {step: 10, phase: reduce}, do: kill, target: worker}
  - {at: {during: 1, phase: swap}, do: kill, target: membership}
expect: {recovery: 10s, steps_lost: 0}
