# The joint network at paper size on nuScenes-lidarseg and Occ3D, for GPUs.
base: joint/nuscenes
model:
  network:
    occ:
      polar_shape: [768, 1024, 64]
      trained_voxels: 131072
data: {class_path: ringvox.training.Occ3DData}
