"""Finding and reading a checkpoint: its files, config, tensors, tokenizer and records."""
