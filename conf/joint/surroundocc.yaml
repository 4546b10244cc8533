# The joint network at paper size on nuScenes-lidarseg and SurroundOcc, for GPUs.
base: joint/nuscenes
model:
  network:
    occ:
      trained_voxels: 131072
data: {class_path: ringvox.training.SurroundOccData}
