# A tiny RAPiD-Seg on the generated sample: all three stages, in minutes on a CPU.
model:
  class_path: ringvox.training.SegmentationTask
  init_args:
    network:
      class_path: ringvox.models.RapidSeg
      init_args:
        voxel_size: 0.2
        point_width: 16
        class_balance: 0.5
        class_share: 0.3
        autoencoder: {slots: 4, widths: [32, 16, 8], share: 0.05, anchors: 256, decoded_points: 4096}
        unet:
          {stem: 16, down: [24, 32, 48], down_blocks: [1, 1, 1], up: [32, 24, 16], up_blocks: [1, 1, 1]}
    optimiser: {learning_rate: 0.01}
data:
  class_path: ringvox.training.SemanticKittiData
  init_args:
    root: "@sample"
    batch_size: 4
    epoch_size: 400
    augment: {sector: 60}
trainer: {accelerator: cpu, max_epochs: 4, gradient_clip_val: 10}
