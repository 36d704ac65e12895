"""Writing a model to a folder, with its config, its records and its card."""
