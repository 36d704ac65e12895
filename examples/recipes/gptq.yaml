# GPTQ: each column's rounding error is made up for by the columns after it.
GPTQModifier:
  config_groups:
    int4:
      targets: [Linear]
      weights: {num_bits: 4, symmetric: true, strategy: group, group_size: 64}
  ignore: [lm_head]
  dampening_frac: 0.01
