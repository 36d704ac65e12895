"""Resume state: the finished results of a run, in memory or in a folder from which a killed run goes on."""

import errno
import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from hf_quant_plugin.checkpoint.tensors import Stored, open_safetensors
from hf_quant_plugin.errors import HfQuantError
from hf_quant_plugin.utils.files import publish
from hf_quant_plugin.utils.ranks import Ranks

_FORMAT = 1
_IDENTITY = "identity.json"


class OtherRunError(HfQuantError):
    """The error for a folder whose saved state belongs to a run with other inputs."""


@dataclass(frozen=True)
class ResumeEntry:
    """One finished result of a run, such as a quantized layer or a smooth scale."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    #: Facts about the result, in any form that JSON can hold.
    info: dict[str, Any] = field(default_factory=dict)


class ResumeState:
    """A run's finished results by key, held in memory.

    Entries come back as they would from a file, with contiguous CPU tensors and with lists for tuples. They must not be
    changed in place.
    """

    def __init__(self) -> None:
        self._held: dict[str, ResumeEntry] = {}
        self._held_at_commit: dict[str, ResumeEntry] = {}

    def __contains__(self, key: str) -> bool:
        return key in self._held

    def __iter__(self) -> Iterator[str]:
        return iter(self._held)

    def get(self, key: str) -> ResumeEntry:
        """The entry that was put under `key`."""
        return self._held[key]

    def info(self, key: str) -> dict[str, Any]:
        """The `info` of the entry under `key`, without reading its tensors."""
        return self._held[key].info

    def put(self, key: str, entry: ResumeEntry) -> None:
        """Keep a copy of `entry` under `key`, in place of any earlier one."""
        tensors = {
            name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name, tensor in entry.tensors.items()
        }
        self._held[key] = ResumeEntry(tensors, json.loads(json.dumps(entry.info)))

    def commit(self) -> None:
        """Mark every entry put so far as finished. A resumed run sees all the entries of a commit, or none."""
        self._held_at_commit = dict(self._held)

    def roll_back(self) -> None:
        """Forget the entries put since the last commit, as a killed run would."""
        self._held = dict(self._held_at_commit)


@dataclass(frozen=True)
class _SavedEntry:
    """An entry in a commit's file, whose tensors are read on request."""

    tensors: dict[str, Stored]
    info: dict[str, Any]


class DiskResumeState(ResumeState):
    """A run's finished results in a folder, with one safetensors file per commit, from which a killed run goes on.

    Rank 0 writes. All ranks put the same entries, and read the same folder. `identity` maps words for the user, such as
    "recipe", to JSON values that a resumed run must repeat.
    """

    def __init__(self, folder: Path, identity: Mapping[str, Any], ranks: Ranks | None = None) -> None:
        super().__init__()
        self._folder = folder
        self._ranks = Ranks.alone() if ranks is None else ranks
        self._stored: dict[str, _SavedEntry] = {}
        #: How many commits are on disk.
        self.commits = self._ranks.on_first(lambda: self._recover(identity))
        if not all(self._ranks.gather((folder / _IDENTITY).is_file())):
            raise HfQuantError(f"Not every rank can see {folder}. Put the output on a file system that all share.")
        for number in range(self.commits):
            self._stored.update(_entries_in(self._path(number)))

    def __contains__(self, key: str) -> bool:
        return key in self._held or key in self._stored

    def __iter__(self) -> Iterator[str]:
        return iter({**self._stored, **self._held})

    def get(self, key: str) -> ResumeEntry:
        """The entry under `key`, whose tensors are read from its file if it has been committed."""
        if key in self._held:
            return self._held[key]
        saved = self._stored[key]
        return ResumeEntry({name: stored.read_once() for name, stored in saved.tensors.items()}, saved.info)

    def info(self, key: str) -> dict[str, Any]:
        """The `info` of the entry under `key`, without reading its tensors."""
        if key in self._held:
            return self._held[key].info
        return self._stored[key].info

    def commit(self) -> None:
        """Write the entries put since the last commit to a new file, and drop them from memory."""
        if not self._held:
            return
        path = self._path(self.commits)
        self._ranks.on_first(lambda: self._write(path))
        self._stored.update(_entries_in(path))
        self._held.clear()
        self.commits += 1

    def _path(self, number: int) -> Path:
        return self._folder / f"{number:05d}.entries"

    def _write(self, path: Path) -> None:
        """Write the uncommitted entries to `path`, which appears only once it is complete."""
        tensors, table = {}, {}
        for number, (key, entry) in enumerate(self._held.items()):
            names = {name: f"{number}.{name}" for name in entry.tensors}
            tensors.update({stored: entry.tensors[name] for name, stored in names.items()})
            table[key] = {"names": names, "info": entry.info}
        draft = path.with_suffix(".draft")
        try:
            save_file(tensors, draft, metadata={"entries": json.dumps(table)})
        except SafetensorError as error:
            draft.unlink(missing_ok=True)
            # The library has the system's error number in its text only.
            number = int(found[1]) if (found := re.search(r"os error (\d+)", str(error))) else errno.EIO
            raise OSError(number, os.strerror(number), str(path)) from error
        publish(draft, path)

    def _recover(self, identity: Mapping[str, Any]) -> int:
        """Prepare the folder for this run, and return the number of commits that it can resume from.

        The unbroken series of commits from the first is kept. Whatever else a killed run left is removed.
        """
        _check_identity(self._folder, identity)
        self._folder.mkdir(parents=True, exist_ok=True)
        count = 0
        if (self._folder / _IDENTITY).is_file():
            count = next(number for number in itertools.count() if not _is_readable_commit(self._path(number)))
        for path in set(self._folder.iterdir()) - set(map(self._path, range(count))) - {self._folder / _IDENTITY}:
            path.unlink()
        draft = self._folder / "identity.draft"
        draft.write_text(json.dumps({"state format": _FORMAT, **identity}, indent=1), encoding="utf-8")
        publish(draft, self._folder / _IDENTITY)
        return count


def _check_identity(folder: Path, identity: Mapping[str, Any]) -> None:
    """Refuse a folder that holds finished work of another run."""
    if not any(folder.glob("*.entries")):
        return
    try:
        saved = dict(json.loads((folder / _IDENTITY).read_text(encoding="utf-8")))
    except (OSError, ValueError, TypeError):
        saved = {}
    wanted = json.loads(json.dumps({"state format": _FORMAT, **identity}))
    if changed := [word for word in {**wanted, **saved} if saved.get(word) != wanted.get(word)]:
        raise OtherRunError(
            f"{folder.parent} holds an unfinished run that differs from this one in its {' and '.join(changed)}. "
            "Repeat that run's command to finish it, or delete that folder to start afresh."
        )


def _entries_in(path: Path) -> dict[str, _SavedEntry]:
    """The entries in a commit's file, by key. Its header is parsed once: it can list thousands of small tensors."""
    with safe_open(path, framework="pt", backend="pread") as file:
        table = json.loads(file.metadata()["entries"])
    tensors = open_safetensors(path)
    return {
        key: _SavedEntry({name: tensors[stored] for name, stored in row["names"].items()}, row["info"])
        for key, row in table.items()
    }


def _is_readable_commit(path: Path) -> bool:
    try:
        _entries_in(path)
    except (SafetensorError, OSError, ValueError, KeyError, TypeError):
        return False
    return True
