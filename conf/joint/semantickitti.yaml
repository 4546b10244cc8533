# The joint network at paper size on SemanticKITTI, for GPUs. One scan in five has voxels.
model:
  class_path: ringvox.training.JointTask
  init_args:
    network:
      class_path: ringvox.models.Joint
      init_args:
        seg:
          class_path: ringvox.models.RapidSeg
          init_args: {variant: ring}
        occ:
          class_path: ringvox.models.PVP
          init_args: {polar_shape: [512, 512, 64]}
        occ_weight: 0.25
    optimiser:
      learning_rate: 0.008
      weight_decay: 0.01
      warmup: 0.02
      moving_average: 0.999
      groups: [{match: "occ.*", rate: 0.0375}]  # PVP's own peak learning rate is 0.0003
data:
  class_path: ringvox.training.SemanticKittiData
  init_args:
    batch_size: 16
    device_batch_size: 8  # for a 40 GB GPU; lower it for a smaller one
    num_workers: 4
    augment: {laser_mix: 0.5, polar_mix: 0.5}
trainer: {max_epochs: 50, precision: bf16-mixed, gradient_clip_val: 10}
