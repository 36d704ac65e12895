"""Running a plan on a model: the engine moves batches and weights, and the passes compute."""
