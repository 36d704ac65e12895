"""The processes of one run under torchrun or accelerate launch, and what they exchange."""

import contextlib
import io
import itertools
import os
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from accelerate.utils.environment import CPUInformation, get_cpu_distributed_information
from torch import Tensor

from hf_quant_plugin.errors import HfQuantError, UnsupportedError

T = TypeVar("T")

#: A rank that dies closes its sockets, which the others see at once. This only ends the wait for one that hangs.
_TIMEOUT = timedelta(hours=2)
_JOINING_TIMEOUT = timedelta(minutes=15)
_groups = itertools.count()


class RankError(HfQuantError):
    """Another process of the run died, or could not be reached."""


class Ranks:
    """The group of processes that calibrate one model together, as seen from one of them.

    Every rank must call the methods that communicate in the same order.
    """

    def __init__(self, rank: int, size: int, device: torch.device | None = None, owns_group: bool = False) -> None:
        self.rank, self.size, self._owns_group = rank, size, owns_group
        #: Where this rank computes: its own GPU, if a type of GPU was asked for.
        self.device = device or torch.device("cpu")

    @classmethod
    def alone(cls) -> Self:
        """The group of a run that has only this process."""
        return cls(0, 1)

    @classmethod
    def from_environment(cls, device: str | torch.device = "cpu", backend: str | None = "gloo") -> Self:
        """Join the processes that the launcher started, if any. `backend` is the device's `collective_backend`."""
        device, launch = own_device(device), _launch()
        started = dist.is_available() and dist.is_initialized()
        if world_size() <= 1:
            return cls(0, 1, device)
        if backend is None:
            raise UnsupportedError(f"Several ranks run on cpu or cuda, not on {device.type}. Start one process.")
        if device.type != "cpu":
            torch.accelerator.set_device_index(device)
        if not started:
            _join(launch, backend)
        return cls(dist.get_rank(), dist.get_world_size(), device, owns_group=not started)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Leave the process group. A rank that still waits for this one gets a RankError."""
        if self._owns_group:
            self._owns_group = False
            dist.destroy_process_group()

    def sum_(self, tensor: Tensor) -> Tensor:
        """Replace a tensor by its sum over all ranks, and return it. Every rank gets the same bits."""
        return self._reduce(tensor, dist.ReduceOp.SUM) if self.size > 1 else tensor

    def max_(self, tensor: Tensor) -> Tensor:
        """Replace a tensor by its elementwise maximum over all ranks, and return it."""
        return self._reduce(tensor, dist.ReduceOp.MAX) if self.size > 1 else tensor

    def gather(self, value: T) -> list[T]:
        """The list of the values that all ranks pass, in rank order.

        Tensors that were on a GPU arrive on this rank's device. A view travels with all of its storage, so clone a
        small part of a large tensor first.
        """
        if self.size == 1:
            return [value]
        # A plain pickle would put each tensor back on the sender's GPU.
        torch.save(value, saved := io.BytesIO())
        parts: list[Any] = [None] * self.size
        with self._talking():
            dist.all_gather_object(parts, saved.getvalue())

        def place(storage: Any, location: str) -> Any:
            return storage if location == "cpu" else storage.to(device=self.device)

        # The bytes come from this same program, not from a file.
        return [torch.load(io.BytesIO(part), place, weights_only=False) for part in parts]

    def on_first(self, work: Callable[[], T]) -> T:
        """Call `work` on rank 0 alone, and return its result or raise its error on every rank."""
        if self.size == 1:
            return work()
        result: Any = None
        refusal = None
        if self.rank == 0:
            try:
                result = work()
            except (HfQuantError, OSError) as error:
                refusal = error
        result, copy = self.gather((result, refusal))[0]
        if copy is not None:
            raise refusal or copy
        return result

    def _reduce(self, tensor: Tensor, operation: Any) -> Tensor:
        place = torch.accelerator.current_device_index() if "nccl" in dist.get_backend() else "cpu"
        sent = tensor.to(place).contiguous()
        with self._talking():
            if not sent.is_cpu and "gloo" in dist.get_backend():
                # NCCL would wait out the timeout for a dead rank.
                dist.all_reduce(torch.zeros(1))
            dist.all_reduce(sent, operation)
        return tensor if sent is tensor else tensor.copy_(sent)

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        """A context that turns the errors of `torch.distributed` into a RankError."""
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise RankError(
                f"Rank {self.rank} lost another rank ({_first_line(error)}). "
                "Look for that rank's error, then run the same command again to resume."
            ) from error


def own_device(device: str | torch.device | None) -> torch.device:
    """The device on which this rank computes. Under a launcher, a type of GPU stands for the rank's own."""
    device = torch.device(device or "cpu")
    if device.type != "cpu" and device.index is None and _launch().world_size > 1 and torch.accelerator.is_available():
        return torch.device(device.type, _launch().local_rank % torch.accelerator.device_count())
    return device


def world_size() -> int:
    """The number of processes that share a run."""
    # WORLD_SIZE=1 lets one process of a training job quantize by itself.
    if os.environ.get("WORLD_SIZE") == "1":
        return 1
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else max(_launch().world_size, 1)


def is_first_rank() -> bool:
    """Whether this process is the one that prints, writes and pushes: rank 0, or the only process."""
    return _launch().rank == 0 or _launch().world_size <= 1 or os.environ.get("WORLD_SIZE") == "1"


def ranks_on_this_machine() -> int:
    """The number of the run's processes that share this machine."""
    return max(_launch().local_world_size, 1)


def _launch() -> CPUInformation:
    """This process's rank and the number of ranks, as the launcher's environment variables give them.

    On CPUs accelerate launches with MPI. Without an address, MPI's variables are a cluster's, and are ignored.
    """
    is_launched = "WORLD_SIZE" in os.environ or "MASTER_ADDR" in os.environ
    return get_cpu_distributed_information() if is_launched else CPUInformation()


def _join(launch: CPUInformation, backend: str) -> None:
    """Start a process group with the other ranks of the launch."""
    try:
        store, rank, size = next(dist.rendezvous("env://", launch.rank, launch.world_size, timeout=_JOINING_TIMEOUT))
        # torchrun's store outlives a group, and the addresses of an earlier one are still in it.
        prefix = f"hf-quant/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_groups)}"
        store = dist.PrefixStore(prefix, store)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_TIMEOUT)
    except (RuntimeError, ValueError) as error:
        raise RankError(
            f"The environment speaks of {launch.world_size} ranks, but they cannot be joined ({_first_line(error)}). "
            "Start the command with torchrun or accelerate launch, or set WORLD_SIZE=1."
        ) from error


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].partition(". This is typically")[0]
