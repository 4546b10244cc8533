# Camera + LiDAR PVP at paper size on Occ3D, for GPUs.
base: occ/openoccupancy-fusion
model:
  network:
    polar_shape: [768, 1024, 64]
    trained_voxels: 131072
data: {class_path: ringvox.training.Occ3DData}
