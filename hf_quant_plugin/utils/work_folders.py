"""The folder `OUTPUT.unfinished`, in which a run drafts a checkpoint folder or a single file.

A run holds a lock on its work folder. The system releases the lock when the run is killed, which is how the next run
tells a leftover from the work of a run that is still going.
"""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from hf_quant_plugin.errors import OutputError
from hf_quant_plugin.utils.files import nearest_folder, work_folder

_LOCK = "lock"


class WorkFolder:
    """The work folder of one output, and the lock on it. `is_part` says whether a run could have put an entry there."""

    def __init__(self, output: Path, is_part: Callable[[Path], bool]) -> None:
        self.output = output
        self.path = work_folder(output)
        self._is_part = is_part
        self._lock = FileLock(self.path / _LOCK, timeout=0)

    def refuse_other_files(self, allow_link: bool) -> None:
        """Raise if the folder's name is taken by anything but a work folder, so that no user's file gets removed."""
        if not os.path.lexists(self.path):
            return
        is_link = self.path.is_symlink()
        try:
            entries = (item for item in self.path.iterdir() if item.name != _LOCK or item.is_dir())
            is_ours = all(map(self._is_part, entries))
        except OSError as error:
            # Another run may just have finished.
            is_ours = isinstance(error, FileNotFoundError) and not is_link
        if not is_ours or (is_link and not allow_link):
            raise OutputError(
                f"{self.path} is needed for unfinished work, but holds other files. Move it, or rename the output."
            )

    def lock(self) -> None:
        """Create the folder and lock it, or raise if another run holds the lock."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except (Timeout, FileNotFoundError):
            raise OutputError(f"Another run is writing {self.output}. Wait for it, or choose another name.") from None

    def unlock(self, keep: bool) -> None:
        """Release the lock. Unless `keep` is set, also remove the folder if nothing else is left in it."""
        if not keep:
            self.remove(_LOCK)
        self._lock.release()
        with suppress(OSError):
            self.path.rmdir()

    def remove(self, *names: str) -> None:
        """Remove these files and folders from the work folder, in order. Those that are missing are passed over."""
        for path in (self.path / name for name in names):
            with suppress(OSError):
                # Without this file, what a kill leaves of a model cannot be taken for one.
                (path / "config.json").unlink()
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                with suppress(OSError):
                    path.unlink()


def check_can_create(path: Path, given: str | os.PathLike[str]) -> None:
    """Raise unless the nearest existing parent of `path` is a writable folder. `given` is the user's spelling."""
    parent = nearest_folder(path.parent)
    if not (parent.is_dir() and os.access(parent, os.W_OK | os.X_OK)):
        raise OutputError(f"{given} cannot be created, as {parent} is not a folder that you can write to.")
