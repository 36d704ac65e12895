"""Matching a PEFT adapter with the layers and the folded scales of its base, and merging it into that base."""
