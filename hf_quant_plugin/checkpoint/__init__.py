"""Finding, reading and writing a model's files."""
