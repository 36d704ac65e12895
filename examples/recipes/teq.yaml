# TEQ trains the scales. Folded into the layers before, they cost nothing at run time.
TEQModifier:
  scheme: W4A16
  targets: [Linear]
  ignore: [lm_head]
  folding: true
