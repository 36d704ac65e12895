"""The make layer: everything that turns a dense model into a quantized one, measures it and publishes it."""
