# RAPiD-Seg at paper size on nuScenes, for GPUs.
base: seg/semantickitti
model:
  network:
    descriptor: {k: [8, 6, 3]}
data:
  class_path: ringvox.training.NuScenesData
  augment: {scene_mix: 0.5}
