"""Telling the files that this package wrote from those that the user added or edited."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from hf_quant_plugin.checkpoint.auxiliary import CARD, LEGAL, LOADED, auxiliary_files, matches
from hf_quant_plugin.checkpoint.fold_record import FOLDS_FILE
from hf_quant_plugin.checkpoint.report import CONVERSION_FILE, RECIPE_FILE, REPORT_FILE
from hf_quant_plugin.checkpoint.shards import INDEX, SINGLE
from hf_quant_plugin.errors import CheckpointError
from hf_quant_plugin.utils.files import file_digest, read_json
from hf_quant_plugin.write.saving.users_files import recorded_copies, users_files

PLOT = "layer_error.png"
#: This file lies in a finished folder until the run's export or push is done too, and identifies that run.
PENDING_FILE = ".hf_quant_pending.json"

#: This is the last line of a card. While its hash matches the text above it, nobody has edited the card.
_SEAL = "\n<!-- Written by hf-quant-plugin, which leaves this card alone once you edit it. {} -->\n"
_WRITTEN = (
    *(SINGLE, INDEX, "model-*-of-*.safetensors", "config.json", "generation_config.json"),
    *(RECIPE_FILE, REPORT_FILE, CONVERSION_FILE, FOLDS_FILE, PLOT),
)
_ADAPTER = ("adapter_config.json", "adapter_model.safetensors")


def sealed(card: str) -> str:
    """The text of a card with a last line added that holds its hash, by which `is_sealed` detects edits."""
    return card + _SEAL.format(hashlib.sha256(card.encode()).hexdigest()[:12])


def is_sealed(card: str) -> bool:
    """Whether a text is a card that this package wrote and nobody has edited."""
    return card == sealed(card.rpartition("\n<!--")[0])


def has_edited_card(folder: Path) -> bool:
    """Whether a folder has a README.md that this package did not write, or that was edited since."""
    return (folder / CARD).is_file() and not is_sealed((folder / CARD).read_text("utf-8", "replace"))


def users_additions(folder: Path) -> list[str]:
    """The files and links that the user added to a saved checkpoint's folder or edited, even hidden or nested ones."""
    copies = recorded_copies(folder)
    written = _WRITTEN if (folder / "config.json").exists() else (*_WRITTEN, *_ADAPTER)
    tokenizer = users_files(folder)
    code = _unrecorded_code(folder, copies or {})

    def is_ours(name: str) -> bool:
        if name == CARD:
            return not has_edited_card(folder)
        if name in (PENDING_FILE, *code) or matches(name, written) or _is_left_over(name):
            return True
        if copies is None:  # 0.1.0 did not record what it copied.
            return matches(name, (*LOADED, *LEGAL))
        is_copy = name in copies and name not in tokenizer and (folder / name).is_file()
        return is_copy and copies[name] == file_digest(folder / name)

    names = []
    for parent, folders, files in os.walk(folder):
        links = [name for name in folders if Path(parent, name).is_symlink()]
        names += [Path(parent, name).relative_to(folder).as_posix() for name in (*files, *links)]
    return sorted(name for name in names if not is_ours(name))


def _unrecorded_code(folder: Path, copies: dict[str, str]) -> list[str]:
    """The Python files of a model with its own code, which transformers saves although no record lists them."""
    with suppress(CheckpointError):
        if read_json(folder / "config.json").get("auto_map"):
            return [name for name in auxiliary_files(folder) if name.endswith(".py") and name not in copies]
    return []


def _is_left_over(name: str) -> bool:
    """Whether a name is that of the temporary file of a write that was killed."""
    return name.startswith(".") and name.endswith(".draft") and matches(name[1 : -len(".draft")], (*_WRITTEN, CARD))
