# A small joint network on nuScenes-lidarseg and OpenOccupancy, for a CPU.
model:
  class_path: ringvox.training.JointTask
  init_args:
    network:
      class_path: ringvox.models.Joint
      init_args:
        seg:
          class_path: ringvox.models.RapidSeg
          init_args:
            variant: ring
            voxel_size: 0.2
            point_width: 16
            class_balance: 0.5
            time_lag: true
            descriptor: {k: [8, 6, 3]}
            autoencoder:
              {slots: 4, widths: [32, 24, 12], share: 0.02, anchors: 512, decoded_points: 8192}
            unet:
              stem: 24
              down: [32, 48, 64, 96]
              down_blocks: [1, 1, 1, 1]
              up: [64, 48, 32, 24]
              up_blocks: [1, 1, 1, 1]
        occ:
          class_path: ringvox.models.PVP
          init_args:
            point_widths: []
            point_pooling: mean
            downsampling: tiled
            grp_blocks: 1
            drop_path: 0.0
            polar_shape: [288, 512, 40]
            z_strides: [1, 1, 8]  # fine levels keep the label grid's layers
            lidar_widths: [12, 16, 24, 48]
            dense_widths: [32, 48, 64]
            blocks: 1
            block_depth: 1
            grp_window: [4, 4, 1]
            head_width: 64
            cross_entropy_weight: 100  # one frame at a time, the other losses are mostly noise
            trained_blocks: 0.12
            trained_voxels: 24576
        occ_weight: 0.02  # since its cross-entropy is so heavy
    optimiser: {learning_rate: 0.009, weight_decay: 0.05, frozen_norm: 0.3}
data:
  class_path: ringvox.training.OpenOccupancyData
  init_args:
    sweeps: 10
    random_sweeps: true
    min_distance: 1.0  # drops most of the sweeps' returns from the vehicle itself
    batch_size: 2
    epoch_size: 400
    val_frames: 32
    augment:
      points_only: 0.5
      crop_to_grid: true
      shift: 0.4
      gain: 0.2
      # Frames without voxels.
      sector: 120
      scale: 0.1
      laser_mix: 0.2
      polar_mix: 0.6
      # Frames with them.
      yaw: 45
      slide: 3
      sector_mix: 0.5
trainer:
  accelerator: cpu
  max_epochs: 4
  gradient_clip_val: 10
