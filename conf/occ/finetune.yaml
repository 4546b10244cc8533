# Fine-tunes an occupancy checkpoint on your own drives:
#   ringvox densify DRIVE --out ROOT
#   ringvox fit -c occ/finetune --init_from CKPT --data.root ROOT
# The network's sizes and its sweeps are the checkpoint's. The classes and the grid are ROOT's.
model:
  class_path: ringvox.training.OccupancyTask
  init_args:
    network:
      class_path: ringvox.models.PVP
    optimiser: {learning_rate: 0.003, frozen_norm: 0.3}
data:
  class_path: ringvox.training.DriveData
  init_args:
    batch_size: 1
    epoch_size: 200
    val_frames: 32
    augment: {yaw: 30, slide: 2, shift: 0.3, gain: 0.1}
trainer: {max_epochs: 2, gradient_clip_val: 35}
