"""The interface of a runtime's own file format, and writing such a file so that it appears whole or not at all."""

import contextlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from transformers import PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

from hf_quant_plugin.checkpoint.source import CheckpointSource, PathArgument
from hf_quant_plugin.errors import OutputError
from hf_quant_plugin.formats.scheme import Scheme
from hf_quant_plugin.utils.files import publish
from hf_quant_plugin.utils.wording import size_text
from hf_quant_plugin.utils.work_folders import WorkFolder, check_can_create

_DRAFT = "draft"


class PlannedLayer(Protocol):
    """A weight that is going to be quantized. Modules that are tied share one such object."""

    scheme: Scheme


#: A function from the planned layers, by their modules' names, to the size of the file in bytes.
SizeEstimator = Callable[[Mapping[str, PlannedLayer]], int]


class FileFormat(ABC):
    """A format of single files, into which a finished checkpoint is repacked for a runtime."""

    #: The format's name in flags, in JSON and in a card's tags, such as "gguf".
    name: str
    #: The format's name in messages.
    title: str
    #: The suffix of the format's files, in lower case and with its dot.
    suffix: str
    #: The name, in the table, of the runtime that reads the format.
    runtime: str
    #: A sentence that tells a user how to get an adapter into the format.
    adapter_advice: str
    #: The card's sentence on how files of the format are tested.
    how_checked: str
    #: For each program that runs the format's files, the address of the page that says how to install it.
    install_pages: Mapping[str, str] = {}
    #: The names of the format's usual files, such as Q4_K_M. As a recipe, each stands for a size.
    mixes: tuple[str, ...] = ()

    def matches(self, path: PathArgument | None) -> bool:
        """Whether a path has this format's suffix."""
        return path is not None and Path(path).suffix.lower() == self.suffix

    @abstractmethod
    def require(self) -> None:
        """Raise if a package that is needed to write the format is not installed."""

    @abstractmethod
    def size_estimator(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase | ProcessorMixin | None,
        source: CheckpointSource | None,
    ) -> SizeEstimator:
        """A function that gives the file's size for any plan of this dense model, and reads no weights.

        This method raises if the format cannot hold the model, and the function raises if it cannot hold the plan.
        """

    def mix_bytes(
        self,
        mix: str,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase | ProcessorMixin | None,
        source: CheckpointSource | None,
    ) -> int:
        """The size of the file that the runtime's own tools make of this dense model, for one of `mixes`."""
        raise NotImplementedError

    @abstractmethod
    def check_source(self, source: CheckpointSource) -> None:
        """Raise if a finished checkpoint cannot be written in this format."""

    @abstractmethod
    def write(
        self, source: CheckpointSource, output: PathArgument, overwrite: bool = False, progress: bool = False
    ) -> "ExportedFile":
        """Repack a finished checkpoint into the file `output`. `check_file` and `drafted` do so safely."""


@dataclass(frozen=True)
class ExportedFile(ABC):
    """A file that has been written for a runtime, with what the command and the card say about it."""

    format: FileFormat
    path: Path
    file_bytes: int
    #: The number of weights in each of the format's tensor types, the commonest first.
    types: dict[str, int]
    #: The ways in which the file departs from the checkpoint.
    notes: list[str]

    @property
    def label(self) -> str:
        """The word by which a file's name tells its kind. By default it is the type that holds most of the weights."""
        return next(iter(self.types))

    @property
    def shares(self) -> str:
        """The share of the weights in each tensor type, as text such as "79% Q4_0, 21% Q8_0"."""
        total = sum(self.types.values())
        return ", ".join(f"{count / total:.0%} {kind}" for kind, count in self.types.items() if count >= total / 200)

    @property
    def side_files(self) -> dict[str, dict[str, Any]]:
        """The JSON files to publish beside this one, by their names."""
        return {}

    @abstractmethod
    def commands(self, repo_id: str, file_name: str, others: Collection[str] = ()) -> dict[str, str]:
        """The shell commands that run a published file, by the name of the program. The runtime comes first.

        `file_name` is the name of this file or of another one of the same model. `others` are the names of the
        repository's other files of this format.
        """

    def details(self) -> dict[str, Any]:
        """The facts about the file that `--json` shows."""
        return {"file_bytes": self.file_bytes, "types": self.types, "notes": self.notes}

    def __str__(self) -> str:
        return f"Saved to {self.path} ({self.format.title}, {size_text(self.file_bytes)}: {self.shares})."


def check_file(output: PathArgument, overwrite: bool) -> Path:
    """The absolute path of `output`, if a new file may go there. A link is replaced, and not followed.

    The draft of a killed run is removed first, so that it neither stays behind nor counts as used disk space. It is an
    error if another run is writing the file.
    """
    path = Path(output).expanduser().absolute()
    try:
        path.name.encode()
    except UnicodeEncodeError:
        # safetensors and the Hub take names only as text.
        raise OutputError(f"The name {os.fsencode(path.name)!r} is not UTF-8. Choose another name.") from None
    check_can_create(path, output)
    if os.path.lexists(_work_folder(path).path):
        with _empty_work_folder(path):
            pass
    _refuse_existing(path, overwrite)
    return path


@contextlib.contextmanager
def drafted(path: Path, overwrite: bool) -> Iterator[Path]:
    """Yield the path at which to write a draft, and rename the draft to `path` unless the block raises."""
    with _empty_work_folder(path) as folder:
        yield folder / _DRAFT
        # The user may have put something there in the meantime.
        _refuse_existing(path, overwrite)
        publish(folder / _DRAFT, path)


def _work_folder(path: Path) -> WorkFolder:
    return WorkFolder(path, is_part=lambda item: item.name == _DRAFT and item.is_file())


@contextlib.contextmanager
def _empty_work_folder(path: Path) -> Iterator[Path]:
    """Yield the locked work folder of a file, without any earlier draft, and remove the folder at the end."""
    work = _work_folder(path)
    work.refuse_other_files(allow_link=False)
    work.lock()
    try:
        work.remove(_DRAFT)
        yield work.path
    finally:
        work.remove(_DRAFT)
        work.unlock(keep=False)


def _refuse_existing(path: Path, overwrite: bool) -> None:
    if path.is_dir():
        raise OutputError(f"{path} is a folder. Name a file.")
    if os.path.lexists(path) and not overwrite:
        raise OutputError(f"{path} exists. Choose another name, or replace it with --overwrite.")
