# A small RAPiD-Seg on SemanticKITTI, for a CPU. It trains on sectors of scans.
model:
  class_path: ringvox.training.SegmentationTask
  init_args:
    network:
      class_path: ringvox.models.RapidSeg
      init_args:
        voxel_size: 0.125
        point_width: 16
        class_balance: 0.5
        class_share: 0.2
        autoencoder:
          {slots: 4, widths: [32, 24, 12], share: 0.03, anchors: 512, decoded_points: 8192}
        unet:
          stem: 24
          down: [32, 48, 64, 96]
          down_blocks: [1, 1, 1, 1]
          up: [64, 48, 32, 24]
          up_blocks: [1, 1, 1, 1]
    optimiser: {learning_rate: 0.008, weight_decay: 0.05, frozen_norm: 0.1}
data:
  class_path: ringvox.training.SemanticKittiData
  init_args:
    batch_size: 2
    epoch_size: 1120
    val_frames: 32
    augment: {sector: 90, scale: 0.1, shift: 0.15, gain: 0.2, laser_mix: 0.2, polar_mix: 0.6}
trainer: {accelerator: cpu, max_epochs: 5, gradient_clip_val: 10}
