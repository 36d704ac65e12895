"""Going on with less, when an accelerator cannot finish a job: first with smaller batches, then on the CPU."""

import gc
import warnings
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch

from hf_quant_plugin.errors import FallbackWarning
from hf_quant_plugin.kernels.devices import CPU, device_for
from hf_quant_plugin.utils.memory import is_out_of_memory

T = TypeVar("T")


class Attempt(NamedTuple):
    """The way in which a job is tried."""

    device: torch.device
    #: Whether each batch is to be one row, and no activation is to wait in the device's memory.
    is_frugal: bool = False


def with_retreat(device: torch.device, job: Callable[[Attempt], T]) -> tuple[T, list[str]]:
    """Run `job` until an attempt succeeds, and return its result and a sentence on each retreat, which was warned of.

    The job is tried again only if an accelerator runs out of memory or lacks an operator.
    """
    attempt = Attempt(device)
    retreats: list[str] = []
    while not (failed := device_for(attempt.device)).is_host:
        try:
            return job(attempt), retreats
        except RuntimeError as error:
            if isinstance(error, NotImplementedError):
                cause, attempt = f"lacks an operator ({str(error).partition('.')[0][:120]})", Attempt(CPU)
            elif is_out_of_memory(error):
                cause, attempt = "ran out of memory", Attempt(CPU) if attempt.is_frugal else Attempt(device, True)
            else:
                raise
        # The error's traceback held the tensors of the attempt until here.
        gc.collect()
        failed.release_memory()
        way = "with smaller batches" if attempt.is_frugal else "on the CPU"
        retreats.append(f"{failed} {cause}, so the work continued {way}.")
        warnings.warn(retreats[-1], FallbackWarning, stacklevel=2)
    return job(attempt), retreats
