# For train_workload.py. With workers.min: 3 the job waits for the replacement, so that it joins.
job:
  steps: 5
  workers: {count: 3, min: 3, start_timeout: 3m}
  membership: {lease: 20s}
faults:
  - {at: {step: 3, phase: reduce, bucket: 1}, do: kill, target: worker}
expect: {steps_lost: 0}
