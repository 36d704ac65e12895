"""Which local folder a checkpoint was made from. A report never says, so it is noted in this user's cache."""

import hashlib
from contextlib import suppress
from os import PathLike
from pathlib import Path

from huggingface_hub import constants

from hf_quant_plugin.checkpoint.report import Report


def cache_folder(purpose: str) -> Path:
    return Path(constants.HF_ASSETS_CACHE) / "hf-quant-plugin" / purpose


def _note(report: Report) -> Path:
    run = report.model_dump_json(include={"layers", "data", "seconds", "bytes_before"})
    return cache_folder("bases") / hashlib.sha256(run.encode()).hexdigest()


def remember_base(report: Report, base: str | PathLike[str] | None) -> None:
    """Does nothing for a Hub id, or for a report of no run. If the note cannot be written, a push asks instead."""
    with suppress(OSError):
        if base and report.modifiers and Path(base, "config.json").is_file():
            _note(report).parent.mkdir(parents=True, exist_ok=True)
            _note(report).write_text(str(Path(base).resolve()), "utf-8")


def recall_base(report: Report) -> str | None:
    with suppress(OSError):
        folder = _note(report).read_text("utf-8")
        return folder if folder and Path(folder, "config.json").is_file() else None
    return None
