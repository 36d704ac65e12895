default_stage:
  default_modifiers:
    GPTQModifier:
      config_groups:
        group_0:
          targets: [Linear]
          weights: {num_bits: 3, type: int, symmetric: true, strategy: group, group_size: 64, observer: imatrix_mse}
      ignore: [lm_head]
