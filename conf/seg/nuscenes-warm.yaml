# Adds RAPiD to the trained LitePT-S, and trains on from there: a short run for one GPU.
# The first prediction is exactly the published model's.
init_from: litept-nuscenes
model:
  class_path: ringvox.training.SegmentationTask
  init_args:
    network:
      class_path: ringvox.models.RapidSeg
      init_args:
        class_share: 0.3
        class_rate: 0.5
    optimiser:
      learning_rate: 0.003
      moving_average: 0.999
      groups:  # what is trained already learns slowly
        - {match: "*.backbone.blocks.*", rate: 0.01}
        - {match: "*.backbone.*", rate: 0.1}
        - {match: "*.head.*", rate: 0.1}
data:
  class_path: ringvox.training.NuScenesData
  init_args:
    batch_size: 4
    device_batch_size: 4  # for a 40 GB GPU; lower it for a smaller one
    num_workers: 4
    augment: {scene_mix: 0.8, scale: 0.1, laser_mix: 0, polar_mix: 0}
trainer:
  max_epochs: 4
  precision: bf16-mixed
  gradient_clip_val: 10
