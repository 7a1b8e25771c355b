# In place of `torchrun --nproc-per-node 4`.
workers: {count: 4}
