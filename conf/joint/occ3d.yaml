# The joint network at paper size on nuScenes-lidarseg and Occ3D, for GPUs.
model:
  class_path: ringvox.training.JointTask
  init_args:
    network:
      class_path: ringvox.models.Joint
      init_args:
        seg:
          class_path: ringvox.models.RapidSeg
          init_args:
            variant: ring
            voxel_size: 0.1  # it has the sweeps' points too
            time_lag: true
            descriptor: {k: [8, 6, 3]}
            autoencoder: {share: 0.04}
        occ:
          class_path: ringvox.models.PVP
          init_args:
            polar_shape: [768, 1024, 64]
            point_widths: [32, 64]
            point_pooling: max
            downsampling: spreading
            dense_widths: [64, 128, 256, 512]
            grp_blocks: 2
            drop_path: 0.1
            trained_voxels: 131072
        occ_weight: 0.25
    optimiser:
      learning_rate: 0.008
      weight_decay: 0.01
      warmup: 0.02
      moving_average: 0.999
      groups:  # PVP's own peak rate is 0.0003
        - {match: "occ.*", rate: 0.0375}
data:
  class_path: ringvox.training.Occ3DData
  init_args:
    sweeps: 10
    random_sweeps: true
    batch_size: 16
    device_batch_size: 4  # for a 40 GB GPU; lower it for a smaller one
    num_workers: 4
    augment: {points_only: 0.5, laser_mix: 0.5, polar_mix: 0.5}
trainer:
  max_epochs: 50
  precision: bf16-mixed
  gradient_clip_val: 10
