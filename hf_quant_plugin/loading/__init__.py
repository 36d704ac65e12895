"""Turning a checkpoint into a model, and back."""
