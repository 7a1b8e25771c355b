# What a kill every second costs a job whose steps take 20 ms. It is a timing, so it wants a quiet
# machine.
job:
  steps: 1000
  workers: {count: 4}
  trainer: {hidden: [16, 16]}
pace: 19ms
faults:
  - {at: {every: 1s}, do: kill, target: worker}
expect: {goodput: 0.9, steps_lost: 0}
