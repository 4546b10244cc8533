# The joint network at paper size on nuScenes-lidarseg and OpenOccupancy, for GPUs.
base: joint/semantickitti
model:
  network:
    seg:
      # Its voxels are coarser, since it has the sweeps' points too.
      voxel_size: 0.1
      time_lag: true
      descriptor: {k: [8, 6, 3]}
    occ:
      polar_shape: [1024, 1024, 80]
data:
  class_path: ringvox.training.OpenOccupancyData
  sweeps: 10
  random_sweeps: true
  device_batch_size: 4  # for a 40 GB GPU; lower it for a smaller one
  augment: {points_only: 0.5}
