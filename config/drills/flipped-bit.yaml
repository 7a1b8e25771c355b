# A bit flips in one worker's weights. No recovery is right, so the job must notice and stop.
job:
  steps: 60
  trainer: {hidden: [16, 16]}
  workers: {count: 3}
faults:
  - {at: {step: 10}, do: flip_bit, target: worker}
expect: {stop: the replicas have diverged}
