# reknit drill cnn-drill.yaml -- python cnn.py
job: cnn.yaml
faults:
  - {at: {step: 50, phase: backward}, do: kill, target: worker}
  - {at: {step: 150, phase: commit}, do: kill, target: membership}
  - {at: {step: 200}, do: join}
  - {at: {step: 300, phase: update}, do: kill, target: worker}
expect:
  steps_lost: 0
  at_least: {accuracy: 0.88}
