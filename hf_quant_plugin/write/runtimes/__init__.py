"""The programs other than transformers that serve our checkpoints, with one folder for each."""
