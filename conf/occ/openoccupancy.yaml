# LiDAR PVP at paper size on OpenOccupancy, for GPUs. The network's defaults are this size.
model:
  class_path: ringvox.training.OccupancyTask
  init_args:
    network: {class_path: ringvox.models.PVP}
    optimiser:
      learning_rate: 0.0003
      weight_decay: 0.01
      warmup: 0.006  # about 500 steps
      moving_average: 0.999
data:
  class_path: ringvox.training.OpenOccupancyData
  init_args:
    sweeps: 10
    random_sweeps: true
    batch_size: 8
    device_batch_size: 8  # for a 40 GB GPU; lower it for a smaller one
    num_workers: 4
trainer: {max_epochs: 24, precision: bf16-mixed, gradient_clip_val: 35}
