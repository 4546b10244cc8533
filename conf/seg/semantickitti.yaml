# RAPiD-Seg at paper size on SemanticKITTI, for GPUs. These are the network's defaults too.
model:
  class_path: ringvox.training.SegmentationTask
  init_args:
    network:
      class_path: ringvox.models.RapidSeg
      init_args:
        voxel_size: 0.05
        descriptor: {k: [10, 7, 5]}
        # Of 50 epochs: 2 for the autoencoder, 36 for R and 12 for C.
        autoencoder: {share: 0.04}
        class_share: 0.24
        unet: {width: 1.0}  # 1.6 is the wide form
    optimiser: {learning_rate: 0.008, weight_decay: 0.01, moving_average: 0}  # or 0.999
data:
  class_path: ringvox.training.SemanticKittiData
  init_args:
    batch_size: 16
    device_batch_size: 16  # for a 40 GB GPU; lower it for a smaller one
    num_workers: 4
    augment: {laser_mix: 0.5, polar_mix: 0.5}
trainer: {max_epochs: 50, precision: bf16-mixed, gradient_clip_val: 10}
