"""The contents that a copy of a model gets of its auxiliary files: no private paths or tokens, and no pickles."""

import json
import os
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch

from hf_quant_plugin.checkpoint.auxiliary import (
    SETTINGS,
    TEKKEN,
    TOKENIZER,
    all_files,
    auxiliary_files,
    has_tokenizer,
    matches,
    without_outside_links,
)
from hf_quant_plugin.checkpoint.sentence_modules import PICKLED_WEIGHTS
from hf_quant_plugin.checkpoint.shards import SINGLE
from hf_quant_plugin.checkpoint.tensors import open_files
from hf_quant_plugin.utils.files import read_json

_LOCAL_PATH = re.compile(r"[/~]|\.\.?[/\\]|[A-Za-z]:[/\\]")


def read_auxiliary(folder: Path, only: Iterable[str] | None = None) -> dict[str, bytes]:
    """The contents of a folder's auxiliary files, or of those that match the patterns in `only`."""
    if only is None:
        names = auxiliary_files(folder)
    else:
        names = without_outside_links(folder, (name for name in all_files(folder) if matches(name, only)))
    return {name: read_scrubbed(folder, name) for name in names}


def read_scrubbed(folder: Path, name: str) -> bytes:
    """The contents that a copy of a file gets: a config loses local paths and tokens, and a pickle is converted."""
    path = folder / name
    if path.name == SINGLE and not path.exists():
        tensors = {key: stored.read().clone() for key, stored in open_files([path.with_name(PICKLED_WEIGHTS)]).items()}
        return safetensors.torch.save(tensors, {"format": "pt"})
    if matches(path.name, SETTINGS) and (clean := scrubbed(data := read_json(path))) != data:
        return (json.dumps(clean, indent=2) + "\n").encode()
    return path.read_bytes()


def fitting_beside(present: Collection[str], offered: Iterable[str]) -> list[str]:
    """The offered file names that can join the `present` ones without replacing a file or mixing two tokenizers."""
    closed = TOKENIZER if has_tokenizer(present) else ()
    return [name for name in offered if name not in present and not matches(name, closed)]


def combine(*layers: Mapping[str, bytes]) -> dict[str, bytes]:
    """The auxiliary files of several folders as one set, in which earlier folders take precedence."""
    files: dict[str, bytes] = {}
    for layer in layers:
        # mistral-common's tokenizer saves this one file. A folder with the same file has the rest of that tokenizer.
        if [name for name in files if matches(name, TOKENIZER)] == [TEKKEN] and layer.get(TEKKEN) == files[TEKKEN]:
            del files[TEKKEN]
        files |= {name: layer[name] for name in fitting_beside(files, layer)}
    return files


def scrubbed(data: dict[str, Any]) -> dict[str, Any]:
    """A copy of a config without the local paths and tokens that transformers records when it saves one."""
    kept = {key: value for key, value in data.items() if not _is_private(key, value)}
    return {key: scrubbed(value) if isinstance(value, dict) else value for key, value in kept.items()}


def _is_private(key: str, value: Any) -> bool:
    """Whether an entry of a config holds a Hub token or a path on this machine."""
    if not isinstance(value, str):
        return False
    if key in ("use_auth_token", "hf_token") or (key == "token" and value.startswith("hf_")):
        return True
    if key.endswith("name_or_path"):
        # A Hub id stays, since the code of some repositories reads it.
        return value.count("/") != 1 or bool(_LOCAL_PATH.match(value)) or os.path.isdir(value)  # noqa: PTH112
    return (key.endswith("_file") or key == "cache_dir") and bool(_LOCAL_PATH.match(value))
