"""Writing the files of a checkpoint folder. Every path that saves a model ends here."""

import itertools
import tempfile
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from hf_quant_plugin.checkpoint.auxiliary import has_tokenizer
from hf_quant_plugin.checkpoint.copying import combine, read_auxiliary
from hf_quant_plugin.checkpoint.provenance import Provenance, credit
from hf_quant_plugin.checkpoint.report import CONVERSION_FILE, RECIPE_FILE, REPORT_FILE
from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.checkpoint.unused import ignore_entries
from hf_quant_plugin.errors import CheckpointError, FallbackWarning
from hf_quant_plugin.utils.defaults import MAX_SHARD_SIZE
from hf_quant_plugin.utils.files import read_json, replace_file, write_json
from hf_quant_plugin.utils.sizes import shard_size_in_bytes
from hf_quant_plugin.write.saving.shard_writer import write_shards
from hf_quant_plugin.write.saving.users_files import users_files, write_auxiliary

MAX_SHARD_BYTES = shard_size_in_bytes(MAX_SHARD_SIZE)


def write_checkpoint(
    folder: Path,
    layout: Mapping[str, Tensor],
    tensors: Iterable[tuple[str, Tensor]],
    config: dict[str, Any],
    provenance: Provenance,
    max_shard_bytes: int = MAX_SHARD_BYTES,
    variant: str | None = None,
) -> dict[str, str]:
    """Write a checkpoint's weights, auxiliary files, records and config.json, and return the copied files' digests.

    `layout` has a placeholder with each stored name, shape and dtype, and `tensors` yields their values in any order.
    """
    # Everything of the source is read first, as `folder` may be the source.
    files = combine(_saved_files(provenance.tokenizer), provenance.source.auxiliary() if provenance.source else {})
    unused = {name: stored for name, stored in provenance.unused.items() if name not in layout}
    if (report := provenance.report) is not None:
        credit(report, provenance.base)
    if settings := config.get("quantization_config"):
        settings["ignore"] = list(dict.fromkeys([*settings.get("ignore", ()), *ignore_entries(unused)]))
    _warn_of_another_models_tokenizer(folder, config)

    layout = {**layout, **{name: stored.placeholder() for name, stored in unused.items()}}
    tensors = itertools.chain(tensors, ((name, stored.read()) for name, stored in unused.items()))
    write_shards(folder, layout, tensors, max_shard_bytes, variant)
    copies = write_auxiliary(folder, files)
    # An earlier model's records would credit this one to the wrong base.
    (folder / CONVERSION_FILE).unlink(missing_ok=True)
    if (folder / REPORT_FILE).exists():
        (folder / RECIPE_FILE).unlink(missing_ok=True)
        (folder / REPORT_FILE).unlink()
    if provenance.recipe is not None:
        replace_file(folder / RECIPE_FILE, provenance.recipe)
    provenance.folds.save(folder)
    # Without this file no loader takes the folder for a model, so it follows the weights.
    write_json(folder / "config.json", config)
    if report is not None:
        if report.quality and report.quality.get("digest") != CheckpointSource.of(folder, variant=variant).digest():
            report.quality = None
        report.copied_files = copies
        report.save(folder)
    return copies


def _saved_files(tokenizer: PreTrainedTokenizerBase | ProcessorMixin | None) -> dict[str, bytes]:
    """The contents of the files that a tokenizer's `save_pretrained` writes, by their names."""
    if tokenizer is None or not hasattr(tokenizer, "save_pretrained"):
        return {}
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        return read_auxiliary(Path(folder))


def _warn_of_another_models_tokenizer(folder: Path, config: dict[str, Any]) -> None:
    with suppress(CheckpointError):
        earlier = read_json(folder / "config.json")
        differs = any(earlier.get(key) != config.get(key) for key in ("model_type", "vocab_size"))
        if differs and has_tokenizer(users_files(folder)):
            message = f"{folder} held another kind of model, and keeps its tokenizer. Save the right tokenizer there."
            warnings.warn(message, FallbackWarning, stacklevel=2)
