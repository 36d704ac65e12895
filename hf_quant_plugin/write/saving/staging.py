"""Staging an output folder, so that it appears whole or not at all and no run overwrites files that are not its own."""

import contextlib
import os
import shutil
import warnings
from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import Self

from hf_quant_plugin.checkpoint.auxiliary import all_files, has_tokenizer, matches
from hf_quant_plugin.checkpoint.report import RECORDS
from hf_quant_plugin.errors import OutputError
from hf_quant_plugin.utils.files import publish, replace_file, work_folder
from hf_quant_plugin.utils.wording import some
from hf_quant_plugin.utils.work_folders import WorkFolder, check_can_create
from hf_quant_plugin.write.saving.ownership import users_additions
from hf_quant_plugin.write.saving.users_files import recorded_copies, users_files

#: These are all that a work folder holds besides its lock, in the order of their removal. While `replacing` is there,
#: a rerun may replace the output.
_PARTS = ("draft", "activations", "replaced", "journal", "replacing")
#: Files with these names, if left beside a new model, would be loaded with it or in its place.
_LOADED_AS_WEIGHTS = ("*.safetensors", "pytorch_model*.bin", "adapter_config.json", "adapter_model.*")

#: The files and folders that a run reads. Names that are no path, such as Hub ids, are passed over.
Inputs = str | PathLike[str] | Iterable[str | PathLike[str]] | None


def check_output(output: str | PathLike[str], inputs: Inputs = None, overwrite: bool = False) -> Path:
    """The absolute path of `output`, if a new checkpoint may go there. Otherwise an OutputError says why not."""
    path = Path(output).expanduser().resolve()
    if isinstance(inputs, str | PathLike):
        inputs = [inputs]
    for name in inputs or ():
        if _lies_in(name, path) or _lies_in(name, work_folder(path)):
            raise OutputError(
                f"{output} holds the source model or another input of this run ({name}), which is never overwritten. "
                "Choose another output folder."
            )
    if Path.cwd().is_relative_to(path) or os.path.ismount(path):
        raise OutputError(
            f"{path} cannot be replaced in one step, as it is a mount point or holds the current folder. "
            "Name a new folder inside it."
        )
    work = work_folder(path)
    if path.exists() and not path.is_dir():
        raise OutputError(f"{output} is a file. Name a folder that is new or empty.")
    if path.exists() and any(path.iterdir()):
        if not any((path / name).is_file() for name in RECORDS):
            raise OutputError(f"{output} holds files that hf-quant did not write. Name a folder that is new or empty.")
        if not (overwrite or (work / "replacing").exists()):
            raise OutputError(
                f"{output} already holds a finished checkpoint. Use it as it is (`hf-quant push` publishes it), "
                "or replace it with --overwrite (overwrite=True)."
            )
        if weights := [name for name in users_additions(path) if matches(name, _LOADED_AS_WEIGHTS)]:
            raise OutputError(
                f"{output} holds weights that hf-quant did not write ({some(weights)}), which loaders would take for "
                "part of the new model. Move them, or choose another output folder."
            )
    _work_folder(path).refuse_other_files(allow_link=True)
    check_can_create(path, output)
    return path


def _lies_in(name: str | PathLike[str], folder: Path) -> bool:
    """Whether a file or a folder is inside `folder`, or is a folder with a link to a file there."""
    if not os.path.exists(name := os.path.expanduser(name)):  # noqa: PTH110, PTH111 (False for text that is no path)
        return False
    paths = [Path(name)]
    if Path(name).is_dir():
        paths += [path for path in Path(name).iterdir() if path.is_symlink() and path.is_file()]
    return any(path.resolve().is_relative_to(folder) for path in paths)


def discard(output: Path) -> None:
    """Remove a checkpoint folder that this package wrote, in one step. A folder with files of the user's stays."""
    if added := users_additions(output):
        warnings.warn(f"{output} is no longer needed. It stays, since it holds {some(added)}.", stacklevel=2)
        return
    with Staging(output, overwrite=True) as staging:
        output.rename(staging.folder / "draft")


def remove_left_over_draft(output: Path) -> None:
    """Remove what a killed `discard` has left. Resume state stays, and so does the folder of a run that is going."""
    if work_folder(output).is_dir() and not output.exists():
        with contextlib.suppress(OutputError), Staging(output):
            pass


def _work_folder(output: Path) -> WorkFolder:
    return WorkFolder(output, is_part=lambda item: item.name in _PARTS or item.name.startswith("."))


class Staging:
    """A context in which a checkpoint is drafted in the locked folder `OUTPUT.unfinished`, and then published.

    After an error, that folder stays only if it holds finished blocks from which a run can resume.
    """

    def __init__(self, output: str | PathLike[str], inputs: Inputs = None, overwrite: bool = False) -> None:
        self.output = check_output(output, inputs, overwrite)
        self._work = _work_folder(self.output)
        self.folder = self._work.path
        self._inputs = inputs
        self._overwrite = overwrite
        self._published = False

    def __enter__(self) -> Self:
        self._work.lock()
        try:
            # A run that held the lock until now may have finished.
            check_output(self.output, self._inputs, self._overwrite)
            self._work.remove("draft", "activations")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        keep = True
        try:
            self._work.remove("draft", "activations")
            replaced = self.folder / "replaced"
            if replaced.exists() and not self.output.exists():
                replaced.rename(self.output)
            keep = not self._published and any((self.folder / "journal").glob("*.entries"))
            if not keep:
                self._work.remove(*_PARTS)
        finally:
            self._work.unlock(keep)

    def draft(self) -> Path:
        """The folder that `publish` turns into the output. Its config.json must be written after its weights."""
        draft = self.folder / "draft"
        if not draft.exists():
            draft.mkdir()
            # Without a record, the user's tokenizer cannot be told from the one that came with the earlier model.
            if recorded_copies(self.output) is not None:
                for name in users_files(self.output):
                    replace_file(draft / name, (self.output / name).read_bytes())
            if has_tokenizer(all_files(draft)):
                warnings.warn(f"The tokenizer in {self.output} is your own, so it stays.", stacklevel=2)
        return draft

    def scratch(self) -> Path:
        """An empty folder for files that never become the output. After a kill, the next run removes it."""
        (self.folder / "draft").mkdir()
        return self.folder / "draft"

    def keep_output(self) -> None:
        """Take the output as it is for this run's result, so that the resume state is removed."""
        self._published = True

    def publish(self) -> None:
        """Rename the draft to the output, replacing an earlier checkpoint but keeping the user's own files in it."""
        # The user may have put something there during a long run.
        check_output(self.output, self._inputs, self._overwrite)
        self._carry_over_users_files()
        (self.folder / "replacing").touch()
        if self.output.exists():
            self._work.remove("replaced")
            self.output.rename(self.folder / "replaced")
        publish(self.draft(), self.output)
        self._published = True

    def _carry_over_users_files(self) -> None:
        draft = self.draft()
        carried = []
        for name in users_additions(self.output):
            old, new = self.output / name, draft / name
            new.parent.mkdir(parents=True, exist_ok=True)
            new.unlink(missing_ok=True)
            try:
                os.link(old, new, follow_symlinks=False)
            except (OSError, NotImplementedError):
                shutil.copy2(old, new, follow_symlinks=False)
            carried.append(name)
        if carried:
            warnings.warn(f"Your own files stay in {self.output} as they are: {some(carried)}.", stacklevel=3)
