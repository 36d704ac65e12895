"""How much memory this process may still take, and giving memory back to the system."""

import contextlib
import ctypes
import mmap
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from hf_quant_plugin.utils.ranks import ranks_on_this_machine

#: Spilled pages stay in the page cache while there is room, so a small budget costs a CPU run little.
_CPU_BUDGET = 128 << 20
_CGROUPS = Path("/sys/fs/cgroup")
_LIBC = ctypes.CDLL(None) if psutil.POSIX else None


def drop_pages(storage: torch.UntypedStorage) -> None:
    """Take a shared file mapping out of the resident set. Its contents stay in the file."""
    if _LIBC is not None:
        _LIBC.madvise(ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(storage.nbytes()), mmap.MADV_DONTNEED)


def trim_heap() -> None:
    """Release the heap's free pages. glibc keeps them, but seldom fits an aligned tensor in the hole that one left."""
    if _LIBC is not None and hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)


def default_budget(device: torch.device) -> int:
    """Bytes of activations to keep in the device's memory."""
    return free_memory(device) // 3 if device.type == "cuda" else _CPU_BUDGET


def free_memory(device: torch.device) -> int:
    """Within the limits of a container or of `ulimit`. The ranks on one machine each get their share."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    shared = min([psutil.virtual_memory().available, *_container_room()])
    return max(min([shared // ranks_on_this_machine(), *_process_room()]), 0)


def _container_room() -> Iterator[int]:
    """For this process's control group and those around it: the limit, less what cannot be reclaimed."""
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
            with contextlib.suppress(OSError, ValueError, KeyError):  # no such file, or the limit is "max"
                stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                yield int((folder / limit).read_text()) - int(stats[used])


def _process_room() -> Iterator[int]:
    process = psutil.Process()
    if psutil.LINUX:
        usage = process.memory_info()
        for kind, used in ((psutil.RLIMIT_DATA, usage.data), (psutil.RLIMIT_AS, usage.vms)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                yield limit - used
