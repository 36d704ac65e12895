"""GGUF files: the table of architectures that serves both writing and loading, and reading such a file."""
