"""Finding the dense model that a checkpoint was made from."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from hf_quant_plugin.calibration.report import REPORT_FILE, Report, hub_id
from hf_quant_plugin.hub import contents
from hf_quant_plugin.hub.source import Source
from hf_quant_plugin.loading.dialects import find_settings
from hf_quant_plugin.loading.provenance import recall_base


def read_report(checkpoint: Source) -> Report | None:
    return Report.load(checkpoint.folder) if (checkpoint.folder / REPORT_FILE).is_file() else None


def is_quantized(checkpoint: Source) -> bool:
    config = contents.read_json(checkpoint.folder / "config.json")
    holders = [config, *(value for value in config.values() if isinstance(value, dict))]
    return find_settings(holders)[0] is not None or (checkpoint.folder / "qconfig.json").is_file()


def has_own_code(model: Any) -> bool:
    """Whether its class came from a repository, through `trust_remote_code`."""
    return type(model).__module__.startswith("transformers_modules.")


def home_of(model: Any, token: str | bool | None, trust_remote_code: bool) -> Source | None:
    """Where a model in memory was loaded from, if that is still there."""
    name = str(getattr(model, "name_or_path", "") or "")
    if hub_id(name):
        return Source(name, getattr(model.config, "_commit_hash", None), token, trust_remote_code)
    return Source(name, None, token, trust_remote_code) if name and Path(name, "config.json").is_file() else None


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
