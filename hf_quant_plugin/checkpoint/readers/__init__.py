"""One reader for each checkpoint format. `registry.py` chooses among them."""
