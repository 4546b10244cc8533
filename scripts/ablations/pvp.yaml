# PVP's ablations, for `ringvox ablate`: each variant's name, and the options that it sets.

# Each of these adds one part to the one before: first the paper's parts, and then our additions.
cartesian:
  model.network.additions: false
  model.network.cells: cartesian
  model.network.stacking: 3d
  model.network.grp_blocks: 0
polar: {model.network.additions: false, model.network.stacking: 3d, model.network.grp_blocks: 0}
pd-conv: {model.network.additions: false, model.network.grp_blocks: 0}
grp: {model.network.additions: false}
fine-features: {model.network.returns_around: false}
returns-around: {}  # the recipe itself
return-spreads: {model.network.return_spreads: [2, 4, 8]}

# Ideas from PointOcc and other strong networks, one at a time, for occ/semantickitti-cpu.
point-encoder: {model.network.point_widths: [32, 32], model.network.point_pooling: max}
finer-volume: {model.network.z_strides: [1, 1, 1]}
spreading: {model.network.downsampling: spreading}
two-grp: {model.network.grp_blocks: 2, model.network.drop_path: 0.1}
moving-average: {model.optimiser.moving_average: 0.99}

# Other changes from the recipe.
cartesian-cells: {model.network.cells: cartesian}
parallel: {model.network.stacking: parallel}
plain-3d: {model.network.stacking: 3d}
no-grp: {model.network.grp_blocks: 0}
no-refinement: {model.network.refine: false}

# Variants for nuScenes. The last two run a fusion recipe without and with its cameras.
unmixed: {data.augment.sector_mix: 0}
line-of-travel: {data.augment.sector_mix: 0, model.network.line_of_travel: true}
sweeps-0: {data.sweeps: 0}
sweeps-5: {data.sweeps: 5}
no-cameras: {model.network.camera.backbone: none, data.cameras: []}
cameras: {}
