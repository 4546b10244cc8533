# LiDAR PVP on SemanticKITTI's scene completion, for GPUs: the paper-size network on the front half.
base: occ/openoccupancy
model:
  network:
    polar_shape: [512, 512, 64]
  optimiser: {warmup: 0.02}  # about 500 steps
data:
  class_path: ringvox.training.SemanticKittiData
  sweeps: 0
  random_sweeps: false
trainer: {max_epochs: 48}
