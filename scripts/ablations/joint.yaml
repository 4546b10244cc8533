# The joint network's ablations, for `ringvox ablate`. Run them on a joint recipe.

joint: {}  # the recipe itself
no-rapid: {model.network.seg.variant: unet}
two-passes: {model.network.seg.variant: class}
