"""How much memory this process may still take, and giving memory back to the system."""

import contextlib
import ctypes
import mmap
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from hf_quant_plugin.utils.ranks import ranks_on_this_machine

_CGROUPS = Path("/sys/fs/cgroup")
_LIBC = ctypes.CDLL(None) if psutil.POSIX else None
#: What allocators and libraries say when memory runs out. Only some raise `torch.OutOfMemoryError`.
_NO_MEMORY = ("allocate memory", "out of memory", "_ALLOC_FAILED", "OUT_OF_DEVICE_MEMORY")


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error says that some device, or the host, has run out of memory."""
    if isinstance(error, torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(words in str(error) for words in _NO_MEMORY)


def drop_pages(storage: torch.UntypedStorage) -> None:
    """Take the pages of a memory-mapped tensor out of the resident set. Their contents stay in the file."""
    if _LIBC is not None:
        _LIBC.madvise(ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(storage.nbytes()), mmap.MADV_DONTNEED)


def trim_heap() -> None:
    """Give the heap's free pages back to the system.

    glibc would keep them, although it seldom fits an aligned tensor into the hole that another has left.
    """
    if _LIBC is not None and hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)


@contextlib.contextmanager
def host_by_default() -> Iterator[None]:
    """A context in which new tensors are made on the CPU, even if the program has called `torch.set_default_device`."""
    # torch's context slows every operator a little, so it is entered only if it changes something.
    with contextlib.nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"):
        yield


def free_host_memory() -> int:
    """The number of bytes that this process may still allocate in the host's memory.

    The limits of a container and of `ulimit` count, and the ranks on one machine each get an equal share.
    """
    shared = min([psutil.virtual_memory().available, *_container_room()])
    return max(min([shared // ranks_on_this_machine(), *_process_room()]), 0)


def _container_room() -> Iterator[int]:
    """The bytes left under the memory limit of each control group that holds this process.

    Memory that the system can reclaim, such as the page cache, counts as free.
    """
    try:
        rows = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    except OSError:
        return
    for _, controllers, group in rows:
        if controllers not in ("", "memory"):
            continue
        limit, used = ("memory.limit_in_bytes", "total_rss") if controllers else ("memory.max", "anon")
        inner = Path(group.lstrip("/"))
        for folder in (_CGROUPS / controllers / place for place in (inner, *inner.parents)):
            with contextlib.suppress(OSError, ValueError, KeyError):  # The file is absent, or the limit is "max".
                stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                yield int((folder / limit).read_text()) - int(stats[used])


def _process_room() -> Iterator[int]:
    """The bytes left under each of the process's own limits, as `ulimit` sets them."""
    process = psutil.Process()
    if psutil.LINUX:
        usage = process.memory_info()
        for kind, used in ((psutil.RLIMIT_DATA, usage.data), (psutil.RLIMIT_AS, usage.vms)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                yield limit - used
