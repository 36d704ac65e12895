"""What the passes of a run build on: the session, the resume state, and facts about the model found by running it."""
