"""Which files of a folder make up a repository, and keeping private things out of them."""

import json
import os
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from hf_quant_plugin.checkpoint.auxiliary import LOADED, SETTINGS, all_files, companions, matches
from hf_quant_plugin.checkpoint.report import RECIPE_FILE, REPORT_FILE
from hf_quant_plugin.checkpoint.shards import INDEX, SINGLE, listed_shards
from hf_quant_plugin.errors import CheckpointError, HfQuantError
from hf_quant_plugin.utils.files import read_json, replace_file

CARD = "README.md"
PLOT = "layer_error.png"

_WEIGHTS = (
    *("model*.safetensors", "*-of-*.safetensors", "*.index.json", "pytorch_model*.bin"),
    *("adapter_config.json", "adapter_model.*", "quantized_weight.pt", "qconfig.json", "quantize_config.json"),
)
_WRITTEN = ("config.json", RECIPE_FILE, REPORT_FILE, PLOT)
_TOKEN = re.compile(rb"\bhf_[A-Za-z0-9]{34,}\b")
_LOCAL_PATH = re.compile(r"[/~]|\.\.?[/\\]|[A-Za-z]:[/\\]")


def affects_loading(name: str) -> bool:
    """Whether a file left over from another model would be taken for part of this one."""
    return matches(name, (*_WEIGHTS, *LOADED, *_WRITTEN))


def shards(folder: Path) -> list[str]:
    """The weight files that a loader would read."""
    if (folder / SINGLE).is_file():
        return [SINGLE]
    if not (folder / INDEX).is_file():
        raise CheckpointError(f"{folder} has no safetensors weights. `hf-quant convert` writes them.")
    if not (names := listed_shards(folder / INDEX)):
        raise CheckpointError(f"{folder / INDEX} lists no shard. Write the checkpoint again.")
    if missing := set(names) - set(all_files(folder)):
        raise CheckpointError(f"{folder} lacks {min(missing)}, which {INDEX} lists. Write the checkpoint again.")
    return names


def model_files(folder: Path) -> list[str]:
    """What a push takes. Logs, data and scripts that happen to lie in the folder stay behind."""
    weights, names = shards(folder), all_files(folder)
    card = (folder / CARD).read_text("utf-8", "replace") if CARD in names else ""
    linked = set(re.findall(r'(?:\]\(|(?:src|href)=")(?:\./)?([^\s")]+)', card))
    fixed = {*_WRITTEN, CARD, *[INDEX] * (weights != [SINGLE])}
    return sorted({*weights, *companions(folder), *(name for name in names if name in fixed or name in linked)})


def mirror(folder: Path, names: Iterable[str], draft: Path) -> None:
    """Copy these files, linking the weights where the system allows it."""
    for name in names:
        (draft / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".safetensors"):
            with suppress(OSError):
                (draft / name).symlink_to((folder / name).resolve())
        if not (draft / name).exists():
            shutil.copyfile(folder / name, draft / name)


def scrub(folder: Path) -> None:
    """Remove the local paths and tokens that transformers records in config files when it saves them."""
    for name in all_files(folder):
        if matches(name, SETTINGS) and (clean := _scrubbed(data := read_json(folder / name))) != data:
            replace_file(folder / name, json.dumps(clean, indent=2) + "\n")


def refuse_tokens(folder: Path, names: Iterable[str], token: str | None) -> None:
    for name in names:
        if not name.endswith(".safetensors"):
            content = (folder / name).read_bytes()
            # A short token, as a private server might accept, would be found in any vocabulary.
            if _TOKEN.search(content) or (token and len(token) >= 16 and token.encode() in content):
                raise HfQuantError(f"The model was not pushed: {name} contains an access token. Remove it from there.")


def _scrubbed(data: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in data.items() if not _is_private(key, value)}
    return {key: _scrubbed(value) if isinstance(value, dict) else value for key, value in kept.items()}


def _is_private(key: str, value: Any) -> bool:
    if not isinstance(value, str):
        return False
    if key in ("use_auth_token", "hf_token") or (key == "token" and value.startswith("hf_")):
        return True
    if key.endswith("name_or_path"):  # code in some repositories reads a Hub id here
        return value.count("/") != 1 or bool(_LOCAL_PATH.match(value)) or os.path.isdir(value)  # noqa: PTH112
    return (key.endswith("_file") or key == "cache_dir") and bool(_LOCAL_PATH.match(value))
