"""Reading a recipe in any of three formats, and resolving it against a model before any work starts."""
