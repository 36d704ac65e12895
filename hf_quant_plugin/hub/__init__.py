"""Writing the model card, and pushing a folder."""
