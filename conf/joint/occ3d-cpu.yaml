# A small joint network on nuScenes-lidarseg and Occ3D, for a CPU.
base: joint/nuscenes-cpu
model:
  network:
    occ:
      polar_shape: [224, 384, 16]
      z_strides: [1, 1, 4]
      trained_blocks: 0.25
data: {class_path: ringvox.training.Occ3DData}
