# A small LiDAR PVP on OpenOccupancy, for a CPU. It predicts at the benchmark's full resolution.
base: occ/semantickitti-cpu
model:
  network:
    polar_shape: [288, 512, 40]
    z_strides: [1, 1, 8]
    dense_widths: [32, 48, 64]
    grp_window: [4, 4, 1]
    # The form in which its options were chosen and its scores measured.
    shortcut: after_relu
    dense_stacking: serial
    upsampling: nearest
    cross_entropy_weight: 100  # with one frame at a time, the other losses are mostly noise
    trained_blocks: 0.12
    trained_voxels: 24576
  optimiser: {weight_decay: 0.1}
data:
  class_path: ringvox.training.OpenOccupancyData
  sweeps: 10
  random_sweeps: true
  min_distance: 1.0  # drops most returns from the vehicle itself
  epoch_size: 600
  augment: {yaw: 45, shift: 0.7, slide: 3}
