"""vLLM as a runtime: its rules for schemes and layers, and the verdict on whether it loads a checkpoint."""
