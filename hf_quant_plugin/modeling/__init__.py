"""Facts about a model's structure: blocks, ties, foldable layers, and projections that servers fuse."""
