"""The draft of a GGUF file, which is written in the folder `FILE.unfinished` and renamed once it is whole.

A run holds a lock on that folder. The system releases the lock when a run is killed, which is how the next run tells
a leftover from the work of a run that is still going.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from hf_quant_plugin.errors import OutputError
from hf_quant_plugin.utils.files import work_folder

_DRAFT, _LOCK = "draft", "lock"


@contextlib.contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """The place at which to write the draft of `path`. Whatever is there at the end is removed, with its folder."""
    folder = work_folder(path)
    _refuse_other_files(folder)
    lock = FileLock(folder / _LOCK, timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except (Timeout, FileNotFoundError):
        raise OutputError(f"Another run is writing {path}. Wait for it, or choose another name.") from None
    try:
        (folder / _DRAFT).unlink(missing_ok=True)
        yield folder / _DRAFT
    finally:
        for name in (_DRAFT, _LOCK):
            with contextlib.suppress(OSError):
                (folder / name).unlink()
        lock.release()
        with contextlib.suppress(OSError):
            folder.rmdir()


def remove_leftover(path: Path) -> None:
    """Remove the draft of `path` that a killed run has left. It is an error if another run is writing the file."""
    folder = work_folder(path)
    if folder.is_symlink() or folder.exists():
        with draft_of(path):
            pass


def _refuse_other_files(folder: Path) -> None:
    try:
        is_ours = all(item.name in (_DRAFT, _LOCK) and item.is_file() for item in folder.iterdir())
    except OSError as error:
        is_ours = isinstance(error, FileNotFoundError)
    if not is_ours or folder.is_symlink():
        raise OutputError(
            f"{folder} is needed for unfinished work, but holds other files. Move it, or rename the output."
        )
