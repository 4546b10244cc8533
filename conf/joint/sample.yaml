# A tiny joint network on the generated sample, in minutes on a CPU.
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
            autoencoder: {slots: 4, widths: [32, 16, 8], share: 0.05, anchors: 256, decoded_points: 4096}
            unet:
              stem: 16
              down: [24, 32, 48]
              down_blocks: [1, 1, 1]
              up: [32, 24, 16]
              up_blocks: [1, 1, 1]
        occ:
          class_path: ringvox.models.PVP
          init_args:
            polar_shape: [192, 256, 32]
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
            trained_blocks: 0.25
            trained_voxels: 12288
        occ_weight: 0.25
    optimiser: {learning_rate: 0.012, frozen_norm: 0.2}
data:
  class_path: ringvox.training.SemanticKittiData
  init_args:
    root: "@sample"
    batch_size: 4
    epoch_size: 600
    augment: {sector: 60, crop_to_grid: true, yaw: 30, sector_mix: 0.5}
trainer: {accelerator: cpu, max_epochs: 3, gradient_clip_val: 10}
