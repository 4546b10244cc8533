# Our reconstruction of camera + LiDAR PVP, without our additions: docs/reproducing.md.
base: occ/openoccupancy-paper
model.network.camera: {backbone: resnet50.a1_in1k, checkpointing: true}
data.cameras: [CAM_FRONT, CAM_FRONT_RIGHT, CAM_BACK_RIGHT, CAM_BACK, CAM_BACK_LEFT, CAM_FRONT_LEFT]
