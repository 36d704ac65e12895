"""The model card: its text, its code snippets and its plot."""
