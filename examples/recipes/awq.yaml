# AWQ scales up the channels that carry large activations; the next modifier rounds.
AWQModifier:
  n_grid: 20
QuantizationModifier:
  scheme: W4A16_ASYM
  targets: [Linear]
  ignore: [lm_head]
