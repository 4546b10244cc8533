# Our reconstruction of LiDAR PVP, without our additions and with the sources' value wherever one is
# known: docs/reproducing.md. Unmarked values are those of OpenOccupancy's baselines.
base: occ/openoccupancy
model:
  network:
    additions: false
    polar_shape: [1024, 2048, 80]  # PARTNER, by PVP's first author, has 2,048 azimuth bins
    point_widths: []
    point_pooling: mean
    dense_widths: [80, 160, 320, 640]
    pyramid_width: 256
    drop_path: 0
  optimiser: {moving_average: 0}
data:
  random_sweeps: false
  device_batch_size: 1
