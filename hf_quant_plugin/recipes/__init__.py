"""Three dialects in, one typed recipe out, resolved against a model before any work."""
