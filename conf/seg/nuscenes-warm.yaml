# Adds RAPiD to the trained LitePT-S, and trains on from there: a short run for one GPU.
# The first prediction is exactly the published model's.
base: seg/semantickitti-warm
init_from: litept-nuscenes
model:
  optimiser:
    learning_rate: 0.003
    groups:  # the imported weights learn slowly
      - {match: "*.backbone.blocks.*", rate: 0.01}
      - {match: "*.backbone.*", rate: 0.1}
      - {match: "*.head.*", rate: 0.1}
data:
  class_path: ringvox.training.NuScenesData
  augment: {scene_mix: 0.8, scale: 0.1, laser_mix: 0, polar_mix: 0}
trainer: {max_epochs: 4}
