# PVP's ablations, for scripts/ablate.py: each variant's name, and the options that it sets.

# Each step of the paper's ladder. Run these on a fusion recipe: the first four switch its cameras off.
cartesian:
  <<: &lidar {model.network.camera.backbone: none, data.cameras: []}
  model.network.cells: cartesian
  model.network.stacking: 3d
  model.network.grp_blocks: 0
polar: {<<: *lidar, model.network.stacking: 3d, model.network.grp_blocks: 0}
pd-conv: {<<: *lidar, model.network.grp_blocks: 0}
grp: *lidar
cameras: {}

# One change at a time from the recipe.
cartesian-cells: {model.network.cells: cartesian}
parallel: {model.network.stacking: parallel}
plain-3d: {model.network.stacking: 3d}
no-grp: {model.network.grp_blocks: 0}
no-refinement: {model.network.refine: false}
sweeps-0: {data.sweeps: 0}
sweeps-5: {data.sweeps: 5}
