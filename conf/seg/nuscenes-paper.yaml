# C-RAPiD-Seg on nuScenes, with the sources' value wherever one is known: docs/reproducing.md.
base: seg/semantickitti-paper
model.network.descriptor.k: [8, 6, 3]  # the paper
data: ringvox.training.NuScenesData
