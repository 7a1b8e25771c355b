# A worker is killed. Its replacement's donor is killed before it hands over the state, and a joiner
# before it has loaded it.
job:
  steps: 60
  trainer: {hidden: [16, 16]}
  workers: {count: 4}
faults:
  - {at: {step: 10}, do: kill, target: worker}
  - {at: {during: 1, phase: transfer}, do: kill, target: donor}
  - {at: {during: 2, phase: transfer}, do: kill, target: joiner}
expect: {recovery: 10s, steps_lost: 0}
