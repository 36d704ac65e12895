"""What is computed on the way through a model: statistics, smoothing scales and quantized weights."""
