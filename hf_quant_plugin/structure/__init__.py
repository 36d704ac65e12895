"""What a model is made of: blocks, experts, foldable pairs, and projections that servers fuse."""
