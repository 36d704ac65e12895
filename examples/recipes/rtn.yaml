# Round to nearest. It needs no calibration data.
QuantizationModifier:
  scheme: W4A16
  targets: [Linear]
  ignore: [lm_head]
