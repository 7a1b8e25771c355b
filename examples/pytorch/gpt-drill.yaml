# reknit drill gpt-drill.yaml -- python gpt.py
job: gpt.yaml
faults:
  - {at: {step: 20, phase: reduce}, do: kill, target: worker}
  - {at: {step: 60}, do: kill_all}
  - {at: {step: 90, phase: prepared}, do: kill, target: reducer}
