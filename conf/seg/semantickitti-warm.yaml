# Adds RAPiD to mmdetection3d's trained MinkUNet, and trains on from there: a short run for one GPU.
# The first prediction is exactly the published model's.
init_from: minkunet34-semantickitti
model:
  class_path: ringvox.training.SegmentationTask
  init_args:
    network:
      class_path: ringvox.models.RapidSeg
      init_args:
        autoencoder: {share: 0.05}
        class_share: 0.3
        class_rate: 0.5
    optimiser:
      learning_rate: 0.005
      moving_average: 0.999
      groups:  # the imported weights learn slowly
        - {match: "*.backbone.*", rate: 0.1}
        - {match: "*.head.*", rate: 0.1}
data:
  class_path: ringvox.training.SemanticKittiData
  init_args:
    batch_size: 4
    device_batch_size: 4  # for a 40 GB GPU; lower it for a smaller one
    num_workers: 4
    augment: {laser_mix: 0.5, polar_mix: 0.5}
trainer: {max_epochs: 6, precision: bf16-mixed, gradient_clip_val: 10}
