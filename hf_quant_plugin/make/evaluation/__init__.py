"""Scoring a model against its base model."""
