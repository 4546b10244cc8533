# A small joint network on nuScenes-lidarseg and OpenOccupancy, for a CPU.
base: joint/semantickitti-cpu
model:
  network:
    seg:
      voxel_size: 0.2
      time_lag: true
      descriptor: {k: [8, 6, 3]}
    occ:
      polar_shape: [288, 512, 40]
      z_strides: [1, 1, 8]
      cross_entropy_weight: 100  # with one frame at a time, the other losses are mostly noise
      trained_blocks: 0.12
      trained_voxels: 24576
    occ_weight: 0.02  # since its cross-entropy is so heavy
data:
  class_path: ringvox.training.OpenOccupancyData
  sweeps: 10
  random_sweeps: true
  min_distance: 1.0  # drops most of the sweeps' returns from the vehicle itself
  epoch_size: 400
  augment: {points_only: 0.5, shift: 0.4, sector: 120, yaw: 45, slide: 3}
