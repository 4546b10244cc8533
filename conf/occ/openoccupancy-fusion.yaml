# Camera + LiDAR PVP at paper size on OpenOccupancy, for GPUs.
base: occ/openoccupancy
model:
  network:
    camera: {backbone: resnet50.a1_in1k, checkpointing: cpu}
data:
  cameras: [CAM_FRONT, CAM_FRONT_RIGHT, CAM_BACK_RIGHT, CAM_BACK, CAM_BACK_LEFT, CAM_FRONT_LEFT]
  image_size: [896, 1600]
  device_batch_size: 2  # for a 40 GB GPU; lower it for a smaller one
  augment: {camera_dropout: 0.1}
