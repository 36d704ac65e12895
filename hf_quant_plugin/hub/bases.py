"""Finding the dense model that a checkpoint was made from."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from huggingface_hub import constants
from huggingface_hub.file_download import repo_folder_name

from hf_quant_plugin.checkpoint.provenance import recall_base
from hf_quant_plugin.checkpoint.readers.table import find_settings, read_settings
from hf_quant_plugin.checkpoint.report import REPORT_FILE, Report
from hf_quant_plugin.errors import FallbackWarning, HfQuantError, UnsupportedError
from hf_quant_plugin.formats.compressed_tensors import CompressedConfig
from hf_quant_plugin.hub.source import Source
from hf_quant_plugin.utils.files import read_json
from hf_quant_plugin.utils.text import hub_id


def read_report(checkpoint: Source) -> Report | None:
    return Report.load(checkpoint.folder) if (checkpoint.folder / REPORT_FILE).is_file() else None


def _settings(checkpoint: Source) -> tuple[Any, ...]:
    config = read_json(checkpoint.folder / "config.json")
    return find_settings([config, *(value for value in config.values() if isinstance(value, dict))])


def is_quantized(checkpoint: Source) -> bool:
    return (checkpoint.folder / "qconfig.json").is_file() or _settings(checkpoint)[0] is not None


def stored_config(checkpoint: Source) -> CompressedConfig | None:
    """None if the checkpoint is dense. Any format but compressed-tensors is refused."""
    found = _settings(checkpoint)
    settings = read_settings(*found)
    if found[0] is None or isinstance(settings, CompressedConfig):
        return settings if isinstance(settings, CompressedConfig) else None
    remedy = "upload it with `hf upload`" if settings is None else "run `hf-quant convert` on it first"
    raise UnsupportedError(f"{checkpoint.name} is not in the compressed-tensors format; {remedy}.")


def has_own_code(model: Any) -> bool:
    """Whether its class came from a repository, through `trust_remote_code`."""
    return type(model).__module__.startswith("transformers_modules.")


def home_of(model: Any, token: str | bool | None, trust_remote_code: bool) -> Source | None:
    """Where a model in memory was loaded from, if that is still there."""
    name = str(getattr(model, "name_or_path", "") or "")
    if not hub_id(name):
        is_there = name and any(Path(name, file).is_file() for file in ("config.json", "qconfig.json"))
        return Source(name, None, token, trust_remote_code) if is_there else None
    home = Source(name, getattr(model.config, "_commit_hash", None) or _cached_commit(name), token, trust_remote_code)
    try:
        return home if home.folder else None
    except HfQuantError as error:
        warnings.warn(f"The files that came with the model cannot be had: {error}", FallbackWarning, stacklevel=2)
        return None


def _cached_commit(repo_id: str) -> str | None:
    """Recent transformers releases forget the commit that they loaded. Take main's in the cache, or else the newest."""
    cache = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo_id, repo_type="model"))
    if (cache / "refs/main").is_file():
        return (cache / "refs/main").read_text("utf-8").strip()
    newest = max(cache.glob("snapshots/*"), key=lambda snapshot: snapshot.stat().st_mtime, default=None)
    return newest.name if newest else None


def base_of_model(model: Any, token: str | bool | None, trust_remote_code: bool) -> Source | None:
    home = home_of(model, token, trust_remote_code or has_own_code(model))
    return find_base(home) if home is not None and is_quantized(home) else home


def find_base(checkpoint: Source) -> Source | None:
    """What its report names, or else its card. The token and the trust given for the checkpoint carry over."""
    report = read_report(checkpoint)
    if report is not None and hub_id(report.base_model):
        return replace(checkpoint, name=str(report.base_model), revision=report.base_revision)
    if report is not None and (folder := recall_base(report)):
        return replace(checkpoint, name=folder, revision=None)
    named = checkpoint.card_data.get("base_model")
    named = named[0] if isinstance(named, list) and len(named) == 1 else named
    # A card that was copied along with the tokenizer names the base of the base, under another relation or none.
    if checkpoint.card_data.get("base_model_relation", "quantized") == "quantized" and hub_id(named):
        return replace(checkpoint, name=str(named), revision=None)
    return None
