"""Running a model block by block, within a memory budget."""
