"""Telling the errors that a model raises on a call that it cannot do from those that must end the run."""

import torch

from hf_quant_plugin.errors import HfQuantError


def must_end_run(error: Exception) -> bool:
    """Whether `error` is one of this package's own or a lack of memory, so that no fallback may hide it."""
    if isinstance(error, HfQuantError | torch.OutOfMemoryError):
        return True
    # torch has no exception class for running out of memory on a CPU.
    return isinstance(error, RuntimeError) and "allocate memory" in str(error)


def first_line(error: Exception) -> str:
    """The start of an error's message, short enough to quote in a report."""
    return str(error).partition("\n")[0][:120]
