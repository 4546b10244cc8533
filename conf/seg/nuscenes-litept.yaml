# RAPiD-Seg with LitePT-S as its backbone, from scratch on nuScenes, for GPUs. R's schedule and
# augmentation are LitePT's. seg/nuscenes-warm starts from its published weights instead.
base: seg/nuscenes
model:
  network:
    backbone: {class_path: ringvox.models.LitePT}
    raw_input: floor
    # Of 64 epochs: 2 for the autoencoder, 50 for R and 12 for C.
    autoencoder: {share: 0.03}
    class_share: 0.19
  optimiser:
    learning_rate: 0.002
    weight_decay: 0.005
    warmup: 0.04
    groups: [{match: "*.backbone.blocks.*", rate: 0.1}]
data:
  batch_size: 8  # 14 scans on average, since most samples mix two
  device_batch_size: 8  # for a 40 GB GPU; lower it for a smaller one
  epoch_size: 15632  # so that an epoch sees about as many scans as the split has
  augment: {scene_mix: 0.8, scale: 0.1, laser_mix: 0, polar_mix: 0}
trainer: {max_epochs: 64}
