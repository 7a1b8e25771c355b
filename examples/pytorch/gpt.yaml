# reknit run gpt.yaml -- python gpt.py
name: gpt
seed: 7
workers: {count: 2}
checkpoint: {every: 50}
