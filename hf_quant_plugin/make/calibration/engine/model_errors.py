"""Telling the errors that a model raises on a call that it cannot do from those that must end the run."""

from hf_quant_plugin.errors import HfQuantError
from hf_quant_plugin.utils.memory import is_out_of_memory


def must_end_run(error: Exception) -> bool:
    """Whether `error` is one of this package's own or a lack of memory, so that no fallback may hide it."""
    return isinstance(error, HfQuantError) or is_out_of_memory(error)


def first_line(error: Exception) -> str:
    """The start of an error's message, short enough to quote in a report."""
    return str(error).partition("\n")[0][:120]
