# SmoothQuant moves activation outliers into the weights, so that both fit in 8 bits.
SmoothQuantModifier:
  smoothing_strength: 0.8
GPTQModifier:
  scheme: W8A8
  targets: [Linear]
  ignore: [lm_head]
