# LiDAR PVP at paper size on SurroundOcc, for GPUs.
base: occ/openoccupancy
model:
  network:
    trained_voxels: 131072
data: {class_path: ringvox.training.SurroundOccData}
