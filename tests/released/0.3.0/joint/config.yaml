# Saved by ringvox fit (82cf7d8e)
seed_everything: 0
trainer:
  accelerator: cpu
  strategy: auto
  devices: 1
  num_nodes: 1
  precision: null
  logger: false
  callbacks: null
  fast_dev_run: false
  max_epochs: 1
  min_epochs: null
  max_steps: -1
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: 0
  log_every_n_steps: 10
  enable_checkpointing: null
  enable_progress_bar: false
  enable_model_summary: false
  accumulate_grad_batches: 1
  gradient_clip_val: 10
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: true
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: null
  enable_autolog_hparams: true
  model_registry: null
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
            voxel_size: 0.4
            point_width: 8
            embedding: true
            attention: true
            class_regions: pseudo
            class_share: 0.3
            class_rate: 0.25
            class_balance: 0.5
            predict_with_ring: false
            descriptor:
              k:
              - 10
              - 7
              - 5
              band_edges:
              - 20.0
              - 35.0
              max_distance: 2.0
              normalisation: log
              geometry: true
              reflectivity: true
            autoencoder:
              slots: 2
              widths:
              - 8
              - 6
              - 4
              share: 0.05
              freeze: true
              contrast: 0.1
              anchors: 64
              decoded_points: 1024
            unet:
              stem: 4
              down:
              - 4
              - 4
              - 4
              down_blocks:
              - 1
              - 1
              - 1
              up:
              - 4
              - 4
              - 6
              up_blocks:
              - 1
              - 1
              - 1
              width: 1.0
              head_strides: null
              trim_edges: false
            voxel_offset: 0.0005
            backbone: null
            interpolate: true
            raw_input: null
            time_lag: false
        occ:
          class_path: ringvox.models.PVP
          init_args:
            polar_shape:
            - 64
            - 64
            - 32
            z_strides:
            - 1
            - 1
            - 8
            stacking: serial
            lidar_widths:
            - 4
            - 4
            - 4
            - 4
            dense_widths:
            - 4
            - 4
            blocks: 1
            block_depth: 1
            grp_blocks: 1
            grp_window:
            - 4
            - 4
            - 1
            head_width: 16
            split_threshold: 0.9
            trained_blocks: 0.03
            trained_voxels: 2048
            cross_entropy_weight: 1.0
            cells: polar
            refine: true
            occupied_threshold: 0.15
            return_spreads: []
            camera:
              backbone: none
              weights: pretrained
              backbone_rate: 0.1
              neck_width: 128
              depth_width: 256
              checkpointing: false
            point_widths: []
            point_pooling: mean
            downsampling: tiled
            drop_path: 0.0
            block_size: auto
            additions: true
            fine_features: true
            returns_around: true
            line_of_travel: false
        seg_weight: 1.0
        occ_weight: 0.25
        backbone_rate: 1.0
    optimiser:
      kind: adamw
      learning_rate: 0.03
      weight_decay: 0.01
      warmup: 0.05
      frozen_norm: 0.2
      scheduler: null
      per_epoch: false
      groups: []
      moving_average: 0.0
    tta: 1
data:
  class_path: ringvox.training.SemanticKittiData
  init_args:
    root: /data/semantickitti
    occupancy_root: null
    sweeps: 0
    random_sweeps: false
    train_split: train
    val_split: val
    test_split: null
    predict_split: null
    batch_size: 2
    device_batch_size: null
    epoch_size: 120
    num_workers: 0
    augment:
      turn: true
      scale: 0.05
      shift: 0.0
      gain: 0.0
      laser_mix: 0.5
      polar_mix: 0.5
      sector: 60.0
      backwards: 0.0
      image_scale: 0.1
      image_turn: 5.4
      camera_dropout: 0.0
      paste_cars: true
      scene_mix: 0.0
      yaw: 30.0
      slide: 0.0
      sector_mix: 0.5
      points_only: 0.0
      crop_to_grid: true
    val_frames: 1
sparse_backend: auto
save_minutes: 15.0
init_from: null
format: 4
