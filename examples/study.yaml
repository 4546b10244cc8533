# The variants of a study, for `ringvox ablate`: each one's name, its row's title and its options.
baseline: {title: Residual blocks}
bottleneck:
  title: Bottleneck blocks (ours)
  model.network.unet.block: {class_path: bottleneck_block.Bottleneck, init_args: {reduction: 2}}
