"""Moving batches and weights through a model within a memory budget."""
