# A small LiDAR PVP on SurroundOcc, for a CPU. It predicts at the benchmark's full resolution.
base: occ/openoccupancy-cpu
model:
  network:
    polar_shape: [288, 384, 16]
    z_strides: [1, 1, 4]
    trained_blocks: 0.25
data: {class_path: ringvox.training.SurroundOccData}
