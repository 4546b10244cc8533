# A small LiDAR PVP on SemanticKITTI's scene completion, for a CPU.
model:
  class_path: ringvox.training.OccupancyTask
  init_args:
    network:
      class_path: ringvox.models.PVP
      init_args:
        polar_shape: [384, 768, 32]
        point_widths: []
        point_pooling: mean
        downsampling: tiled
        z_strides: [1, 1, 2]  # fine levels keep the label grid's layers
        lidar_widths: [12, 16, 24, 48]
        dense_widths: [16, 32, 48]
        blocks: 1
        block_depth: 1
        grp_blocks: 1
        grp_window: [4, 4, 4]
        drop_path: 0
        head_width: 64
        trained_blocks: 0.5
        trained_voxels: 32768
    optimiser: {learning_rate: 0.01, frozen_norm: 0.4}
data:
  class_path: ringvox.training.SemanticKittiData
  init_args:
    batch_size: 1
    epoch_size: 600
    val_frames: 32
    augment: {yaw: 30, slide: 2, shift: 0.3, gain: 0.1, sector_mix: 0.5}
trainer: {accelerator: cpu, max_epochs: 4, gradient_clip_val: 35}
