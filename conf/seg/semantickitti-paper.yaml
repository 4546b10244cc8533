# C-RAPiD-Seg on SemanticKITTI, with the sources' value wherever one is known: docs/reproducing.md.
base: seg/semantickitti
model:
  network:
    unet: {width: 1.6}  # the paper's baseline has the score of OpenPCSeg's wide U-Net
    class_regions: truth  # summaries
    descriptor: {normalisation: scan_max}  # the authors' code
    autoencoder: {contrast: 0.05}  # the authors' code: 0.1 on the mean of the two terms that we sum
    class_rate: 1  # our lower rate for C is in no source
    voxel_offset: 0  # nor is our offset
  optimiser: {kind: sgd, learning_rate: 0.001}  # summaries
data:
  device_batch_size: 8  # for a 40 GB GPU; lower it for a smaller one
trainer: {max_epochs: 100}  # summaries
