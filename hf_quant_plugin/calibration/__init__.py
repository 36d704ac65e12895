"""Data, the one block-by-block runner, resume, ranks, evaluation and the report."""
