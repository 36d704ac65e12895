"""One reader for each checkpoint format. `table` chooses among them."""
