# The small PVP on OpenOccupancy, with six small images through a frozen ResNet-18.
base: occ/openoccupancy-cpu
model:
  network:
    camera: {backbone: resnet18.a1_in1k, backbone_rate: 0, neck_width: 16, depth_width: 48}
data:
  cameras: [CAM_FRONT, CAM_FRONT_RIGHT, CAM_BACK_RIGHT, CAM_BACK, CAM_BACK_LEFT, CAM_FRONT_LEFT]
  image_size: [160, 288]
  augment: {sector_mix: 0, camera_dropout: 0.15}
