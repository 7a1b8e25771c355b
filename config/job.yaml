# Four workers train a small network on Fashion-MNIST, to about 89% test accuracy in a few seconds.
#
#     reknit run config/job.yaml
#     reknit run config/job.yaml --set workers.count=2     the same bits, from fewer workers
#     reknit check config/job.yaml                         every setting, defaults included
name: fashion-mnist
seed: 7
epochs: 8

workers:
  count: 4
  threads: 1 # for each worker's matrix products; it changes the bits, and `count` does not

# Each batch is cut into the same shares however many workers there are. When one dies, the others
# take over its shares.
batch:
  size: 512
  shares: 8

# Every share moves batch norm's statistics. Without this rule, only share 0's would be kept.
buffers:
  - {match: "*.running_*", policy: mean}

trainer:
  data: /usr/share/datasets/fashion-mnist # from the Debian package dataset-fashion-mnist
  hidden: [128, 128]
  dropout: 0.05
  learning_rate: 0.005 # `reknit reload` can change it while the job runs
  decay: true # along a cosine, to zero at the end
