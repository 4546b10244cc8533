# A small RAPiD-Seg on nuScenes-lidarseg, for a CPU. It trains on sectors of scans.
base: seg/semantickitti-cpu
model:
  network:
    voxel_size: 0.15
    descriptor: {k: [8, 6, 3]}
    autoencoder: {share: 0.05}
data:
  class_path: ringvox.training.NuScenesData
  epoch_size: 400
  augment: {sector: 120}
trainer: {max_epochs: 4}
