"""Running a recipe on a model in memory, or from folder to folder."""
