# RAPiD-Seg's ablations, for `ringvox ablate`: each variant's name, and the options that it sets.

# The models.
unet: {model.network.variant: unet}
pdd: {model.network.variant: pdd}
ring: {model.network.variant: ring}
class: {model.network.variant: class}

# C-RAPiD-Seg's parts.
no-geometry: {model.network.descriptor.geometry: false}
no-reflectivity: {model.network.descriptor.reflectivity: false}
no-embedding: {model.network.embedding: false}
no-attention: {model.network.attention: false}
attention-alone:
  {model.network.descriptor.geometry: false, model.network.descriptor.reflectivity: false}

# The number of neighbours in each range band.
# The paper tries 7 and 5 on SemanticKITTI, and 6 and 3 on nuScenes.
k7: {model.network.descriptor.k: [7, 7, 7]}
k5: {model.network.descriptor.k: [5, 5, 5]}
pdd-k7: {model.network.variant: pdd, model.network.descriptor.k: [7, 7, 7]}
pdd-k5: {model.network.variant: pdd, model.network.descriptor.k: [5, 5, 5]}
k6: {model.network.descriptor.k: [6, 6, 6]}
k3: {model.network.descriptor.k: [3, 3, 3]}

# Choices that the paper leaves open.
ring-log: {model.network.variant: ring, model.network.descriptor.normalisation: log}
ring-linear: {model.network.variant: ring, model.network.descriptor.normalisation: linear}
ring-scan-max: {model.network.variant: ring, model.network.descriptor.normalisation: scan_max}
ring-unfrozen:  # as in the authors' code
  title: R, autoencoder still training
  model.network.variant: ring
  model.network.autoencoder.freeze: false
  model.network.autoencoder.weight: 0.5
  model.network.autoencoder.contrast: 0.05
regions-pseudo: {model.network.class_regions: pseudo}
regions-truth: {model.network.class_regions: truth}
regions-mix: {model.network.class_regions: mix}
