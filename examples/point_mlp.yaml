# PYTHONPATH=examples ringvox fit -c examples/point_mlp.yaml --data.root DIR
model:
  class_path: ringvox.training.SegmentationTask
  init_args:
    network:
      class_path: point_mlp.PointMLP
      init_args: {width: 16}
    optimiser: {learning_rate: 0.05}
data:
  class_path: point_mlp.NpzData
trainer:
  max_steps: 100
  check_val_every_n_epoch: 100
