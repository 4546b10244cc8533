# A small joint network on SemanticKITTI, for a CPU.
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
            voxel_size: 0.125
            point_width: 16
            class_balance: 0.5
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
            polar_shape: [256, 320, 32]
            point_widths: []
            point_pooling: mean
            downsampling: tiled
            z_strides: [1, 1, 4]  # fine levels keep the label grid's layers
            lidar_widths: [12, 16, 24, 48]
            dense_widths: [32, 48, 64]
            blocks: 1
            block_depth: 1
            grp_blocks: 1
            grp_window: [4, 4, 1]
            drop_path: 0
            # The form in which its options were chosen and its scores measured.
            shortcut: after_relu
            dense_stacking: serial
            upsampling: nearest
            head_width: 64
            trained_blocks: 0.5
            trained_voxels: 32768
        occ_weight: 0.25
    optimiser: {learning_rate: 0.009, weight_decay: 0.05, frozen_norm: 0.3}
data:
  class_path: ringvox.training.SemanticKittiData
  init_args:
    batch_size: 2
    epoch_size: 1300
    val_frames: 32
    augment:
      points_only: 0.55
      crop_to_grid: true
      shift: 0.2
      gain: 0.2
      # Frames without voxels.
      sector: 90
      scale: 0.1
      laser_mix: 0.2
      polar_mix: 0.6
      # Frames with them.
      yaw: 30
      slide: 2
      sector_mix: 0.5
trainer: {accelerator: cpu, max_epochs: 4, gradient_clip_val: 10}
