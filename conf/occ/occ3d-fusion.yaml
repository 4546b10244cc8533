# Camera + LiDAR PVP at paper size on Occ3D, for GPUs.
model:
  class_path: ringvox.training.OccupancyTask
  init_args:
    network:
      class_path: ringvox.models.PVP
      init_args:
        polar_shape: [768, 1024, 64]
        point_widths: [32, 64]
        point_pooling: max
        downsampling: spreading
        dense_widths: [64, 128, 256, 512]
        grp_blocks: 2
        drop_path: 0.1
        trained_voxels: 131072
        camera: {backbone: resnet50.a1_in1k, checkpointing: cpu}
    optimiser:
      learning_rate: 0.0003
      weight_decay: 0.01
      warmup: 0.006  # about 500 steps
      moving_average: 0.999
data:
  class_path: ringvox.training.Occ3DData
  init_args:
    sweeps: 10
    random_sweeps: true
    cameras: [CAM_FRONT, CAM_FRONT_RIGHT, CAM_BACK_RIGHT, CAM_BACK, CAM_BACK_LEFT, CAM_FRONT_LEFT]
    image_size: [896, 1600]
    batch_size: 8
    device_batch_size: 2  # for a 40 GB GPU; lower it for a smaller one
    num_workers: 4
    augment: {camera_dropout: 0.1}
trainer:
  max_epochs: 24
  precision: bf16-mixed
  gradient_clip_val: 35
