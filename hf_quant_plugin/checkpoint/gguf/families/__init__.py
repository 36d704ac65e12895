"""The rows of the table of architectures, with one module for each family of models."""
