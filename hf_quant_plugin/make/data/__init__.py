"""From a user's data to batches of tensors."""
