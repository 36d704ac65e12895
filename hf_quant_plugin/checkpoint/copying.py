"""Copying auxiliary files into a folder, without private things and without touching the user's own tokenizer."""

import hashlib
import json
import os
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch

from hf_quant_plugin.checkpoint.auxiliary import (
    PROCESSOR,
    SETTINGS,
    TEKKEN,
    TOKENIZER,
    all_files,
    auxiliary_files,
    has_tokenizer,
    matches,
    without_outside_links,
)
from hf_quant_plugin.checkpoint.report import RECORDS
from hf_quant_plugin.checkpoint.sentence_modules import PICKLED_WEIGHTS
from hf_quant_plugin.checkpoint.shards import SINGLE
from hf_quant_plugin.checkpoint.tensors import open_files
from hf_quant_plugin.errors import CheckpointError
from hf_quant_plugin.utils.files import file_digest, read_json, replace_file

#: The files of each group are only right together, so all of them come from one place.
USERS_GROUPS = (TOKENIZER, PROCESSOR)
_LOCAL_PATH = re.compile(r"[/~]|\.\.?[/\\]|[A-Za-z]:[/\\]")


def read_auxiliary(folder: Path, only: Iterable[str] | None = None) -> dict[str, bytes]:
    """The contents of a folder's auxiliary files, or of those that match the patterns in `only`."""
    if only is None:
        names = auxiliary_files(folder)
    else:
        names = without_outside_links(folder, (name for name in all_files(folder) if matches(name, only)))
    return {name: read_scrubbed(folder, name) for name in names}


def read_scrubbed(folder: Path, name: str) -> bytes:
    """The contents that a copy of the file gets: a config without private things, and weights never as a pickle."""
    path = folder / name
    if path.name == SINGLE and not path.exists():
        tensors = {key: stored.read().clone() for key, stored in open_files([path.with_name(PICKLED_WEIGHTS)]).items()}
        return safetensors.torch.save(tensors, {"format": "pt"})
    if matches(path.name, SETTINGS) and (clean := scrubbed(data := read_json(path))) != data:
        return (json.dumps(clean, indent=2) + "\n").encode()
    return path.read_bytes()


def fitting_beside(present: Collection[str], offered: Iterable[str]) -> list[str]:
    """Those of `offered` that neither replace a present file nor mix two tokenizers."""
    closed = TOKENIZER if has_tokenizer(present) else ()
    return [name for name in offered if name not in present and not matches(name, closed)]


def combine(*layers: Mapping[str, bytes]) -> dict[str, bytes]:
    """The files of several folders, the first taking precedence."""
    files: dict[str, bytes] = {}
    for layer in layers:
        # mistral-common's tokenizer saves this one file. A folder with the same file has the rest of that tokenizer.
        if [name for name in files if matches(name, TOKENIZER)] == [TEKKEN] and layer.get(TEKKEN) == files[TEKKEN]:
            del files[TEKKEN]
        files |= {name: layer[name] for name in fitting_beside(files, layer)}
    return files


def recorded_copies(folder: Path) -> dict[str, str] | None:
    """The digests of what this package copied there. None if the folder has no such record."""
    for record in RECORDS:
        with suppress(CheckpointError):
            if isinstance(copies := read_json(folder / record).get("copied_files"), dict):
                return copies
    return None


def users_files(folder: Path) -> list[str]:
    """The tokenizer and the processor, if the user put them there or has edited any of their files."""
    names, copies, kept = all_files(folder), recorded_copies(folder) or {}, []
    for group in USERS_GROUPS:
        members = [name for name in names if matches(name, group) and (folder / name).is_file()]
        if any(copies.get(name) != file_digest(folder / name) for name in members):
            kept += members
    return kept


def write_auxiliary(folder: Path, files: Mapping[str, bytes], replace_copies: bool = True) -> dict[str, str]:
    """Add the files that `folder` lacks, and give the new `copied_files` of its record.

    With `replace_copies`, the unedited copies that came with an earlier model make way.
    """
    names, kept, record = all_files(folder), users_files(folder), recorded_copies(folder) or {}
    copies = {n: record[n] for n in names if n in record and n not in kept and record[n] == file_digest(folder / n)}
    for name in list(copies) if replace_copies else ():
        if name in files or (matches(name, TOKENIZER) and has_tokenizer(files)):
            (folder / name).unlink()
            del copies[name]
    for name in fitting_beside(all_files(folder), files):
        replace_file(folder / name, files[name])
        copies[name] = hashlib.sha256(files[name]).hexdigest()
    return copies


def scrubbed(data: dict[str, Any]) -> dict[str, Any]:
    """Without the local paths and tokens that transformers records in config files when it saves them."""
    kept = {key: value for key, value in data.items() if not _is_private(key, value)}
    return {key: scrubbed(value) if isinstance(value, dict) else value for key, value in kept.items()}


def _is_private(key: str, value: Any) -> bool:
    if not isinstance(value, str):
        return False
    if key in ("use_auth_token", "hf_token") or (key == "token" and value.startswith("hf_")):
        return True
    if key.endswith("name_or_path"):  # code in some repositories reads a Hub id here
        return value.count("/") != 1 or bool(_LOCAL_PATH.match(value)) or os.path.isdir(value)  # noqa: PTH112
    return (key.endswith("_file") or key == "cache_dir") and bool(_LOCAL_PATH.match(value))
