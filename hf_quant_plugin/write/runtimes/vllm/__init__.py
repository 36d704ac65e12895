"""What vLLM can load."""
