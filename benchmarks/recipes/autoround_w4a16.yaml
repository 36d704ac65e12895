default_stage:
  default_modifiers:
    AutoRoundModifier:
      iters: 50
      batch_size: 1
      enable_torch_compile: false
      config_groups:
        group_0:
          targets: [Linear]
          weights: {num_bits: 4, type: int, symmetric: true, strategy: group, group_size: 64}
      ignore: [lm_head]
