# A small LiDAR PVP on Occ3D, for a CPU. It predicts at the benchmark's full resolution.
model:
  class_path: ringvox.training.OccupancyTask
  init_args:
    network:
      class_path: ringvox.models.PVP
      init_args:
        point_widths: []
        point_pooling: mean
        downsampling: tiled
        grp_blocks: 1
        drop_path: 0.0
        polar_shape: [224, 384, 16]
        z_strides: [1, 1, 4]  # fine levels keep the label grid's layers
        lidar_widths: [12, 16, 24, 48]
        dense_widths: [32, 48, 64]
        blocks: 1
        block_depth: 1
        grp_window: [4, 4, 1]
        head_width: 64
        cross_entropy_weight: 100  # one frame at a time, the other losses are mostly noise
        trained_blocks: 0.25
        trained_voxels: 24576
    optimiser: {learning_rate: 0.01, weight_decay: 0.1, frozen_norm: 0.4}
data:
  class_path: ringvox.training.Occ3DData
  init_args:
    sweeps: 10
    random_sweeps: true
    min_distance: 1.0  # drops most returns from the vehicle itself
    batch_size: 1
    epoch_size: 600
    val_frames: 32
    augment: {yaw: 45, shift: 0.7, slide: 3, gain: 0.1, sector_mix: 0.5}
trainer:
  accelerator: cpu
  max_epochs: 4
  gradient_clip_val: 35
