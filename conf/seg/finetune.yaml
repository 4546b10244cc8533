# Fine-tunes a checkpoint on your own labelled scans, in ROOT/train and ROOT/val:
#   ringvox fit -c seg/finetune --init_from CKPT --data.root ROOT [--data.classes "[road, car]"]
# The network's sizes, its sensor and by default its classes are the checkpoint's.
model:
  class_path: ringvox.training.SegmentationTask
  init_args:
    network:
      class_path: ringvox.models.RapidSeg
    optimiser: {learning_rate: 0.003, frozen_norm: 0.3}
data:
  class_path: ringvox.training.FolderData
  init_args:
    batch_size: 2
    epoch_size: 200
    augment: {sector: 120, laser_mix: 0.3, polar_mix: 0.3}
trainer: {max_epochs: 4, gradient_clip_val: 10}
