"""The passes of a run, which compute statistics, smooth scales and quantized weights on the way through a model."""
