# reknit run cnn.yaml -- python cnn.py
name: cnn
seed: 7
workers: {count: 2}

# Without this rule, batch norm would keep the statistics of share 0 alone.
buffers:
  - {match: "*.running_*", policy: batch_norm}
