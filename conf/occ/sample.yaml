# A tiny LiDAR PVP on the generated sample, in minutes on a CPU.
model:
  class_path: ringvox.training.OccupancyTask
  init_args:
    network:
      class_path: ringvox.models.PVP
      init_args:
        polar_shape: [256, 384, 40]
        point_widths: []
        point_pooling: mean
        downsampling: tiled
        z_strides: [1, 1, 8]
        lidar_widths: [12, 16, 24, 32]
        dense_widths: [16, 32]
        blocks: 1
        block_depth: 1
        grp_blocks: 1
        grp_window: [4, 4, 1]
        drop_path: 0
        head_width: 48
        trained_blocks: 0.1
        trained_voxels: 12288
    optimiser: {learning_rate: 0.015, frozen_norm: 0.2}
data:
  class_path: ringvox.training.OpenOccupancyData
  init_args:
    root: "@sample"
    sweeps: 2
    random_sweeps: true
    batch_size: 4
    epoch_size: 200
trainer: {accelerator: cpu, max_epochs: 2, gradient_clip_val: 35}
