"""Facts about a model's structure: its blocks, embeddings, ties, stored names, and the layers that servers fuse."""
