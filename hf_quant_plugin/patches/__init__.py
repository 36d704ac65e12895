"""Every patch of transformers, PEFT and torch.

Each wrapper calls the original unchanged for a model that this package has nothing to do with. Its docstring says why
no hook of the patched library can do the job.
"""
