"""The commands `hf-quant inspect` and `convert`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from hf_quant_plugin.checkpoint.gguf.names import SUFFIX, split_name
from hf_quant_plugin.cli import arguments
from hf_quant_plugin.cli.arguments import flag
from hf_quant_plugin.cli.output import hide_progress_bars, show, show_json, show_table
from hf_quant_plugin.errors import HfQuantError
from hf_quant_plugin.utils.wording import size_text

if TYPE_CHECKING:
    from hf_quant_plugin.checkpoint.adapter_source import AdapterSource
    from hf_quant_plugin.checkpoint.source import CheckpointSource

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt")
_RECIPE_SUFFIXES = (".yaml", ".yml", ".json")


def inspect(
    source: Annotated[
        str, arguments.argument("A checkpoint (folder, Hub id or GGUF file), a recipe file or a preset.")
    ],
    revision: arguments.SourceRevision = None,
    as_json: arguments.Json = False,
) -> None:
    """Show a checkpoint's schemes, real bits per weight and dense layers, or a recipe in full. Reads no weights."""
    is_gguf = split_name(source) is not None or source.lower().endswith(SUFFIX)
    if not is_gguf and _is_recipe(source):
        if revision is not None:
            raise HfQuantError("--revision is for a checkpoint on the Hub, and not for a recipe; leave it out.")
        return _inspect_recipe(source, as_json)

    from hf_quant_plugin.checkpoint.inspection import inspect_checkpoint
    from hf_quant_plugin.checkpoint.source import CheckpointSource
    from hf_quant_plugin.write.saving.card.model_card import by_kind
    from hf_quant_plugin.write.saving.card.plot import width_rows, width_series

    folder = Path(source).parent if Path(source).is_file() and not is_gguf else source
    checkpoint = CheckpointSource.of(folder, revision=revision)
    checkpoint.refuse_local_revision("--revision")
    info = inspect_checkpoint(checkpoint)
    if as_json:
        return show_json(info.to_dict())
    show(f"{info.architecture or 'Unknown architecture'}, {info.dialect}")
    show(f"{info.parameters:,} parameters in {size_text(info.file_bytes)}: {info.bits_per_weight:.2f} bits each")
    if info.groups:
        rows = [(g.scheme, g.format, len(g.layers), f"{g.weights:,}", f"{g.bits_per_weight:.2f}") for g in info.groups]
        show_table(["Scheme", "Format", "Layers", "Weights", "Bits"], rows, numbers_from=2)
    if widths := width_series(info.layers):
        show("\n".join(width_rows(widths)))
    if info.groups and info.skipped:
        show(f"Left dense: {by_kind(info.skipped)}")
    if info.kv_cache:
        show(f"Key-value cache: {info.kv_cache}")
    return None


def convert(
    checkpoint: arguments.Checkpoint,
    output: Annotated[Path, flag("The folder, or the .gguf file, to write.", "--output", "-o", metavar="PATH")],
    dense: Annotated[
        bool | None,
        flag("What to write. Default: packed for Neural Compressor, and otherwise dense.", "--dense/--packed"),
    ] = None,
    dtype: arguments.Dtype = "auto",
    overwrite: arguments.Overwrite = False,
    base_model: Annotated[
        str | None,
        flag(
            "The checkpoint to rescale an adapter for, or the model to take a missing config from.",
            metavar="MODEL",
        ),
    ] = None,
    revision: arguments.SourceRevision = None,
    trust_remote_code: arguments.TrustCode = False,
    as_json: arguments.Json = False,
) -> None:
    """Rewrite a quantized checkpoint as a dense model, as compressed-tensors or as a GGUF file.

    Given an adapter, write it rescaled for the checkpoint that --base-model names.
    """
    from hf_quant_plugin.checkpoint.adapter_source import AdapterSource
    from hf_quant_plugin.checkpoint.source import CheckpointSource
    from hf_quant_plugin.loading.auto import find_adapters_base
    from hf_quant_plugin.write.runtimes.table import file_format_of

    hide_progress_bars()
    if (base_format := file_format_of(base_model)) is not None:
        raise HfQuantError(
            f"{base_model} is a {base_format.title} file, which holds no record of folded scales. Give --base-model "
            "the folder that the file was converted from."
        )
    source = CheckpointSource.of(checkpoint, base_model, revision=revision, trust_remote_code=trust_remote_code)
    source.refuse_local_revision("--revision")
    file_format = file_format_of(output)
    if isinstance(adapter := find_adapters_base(source), AdapterSource):
        if file_format is not None:
            raise HfQuantError(
                f"{checkpoint} is an adapter. {file_format.adapter_advice} Or merge it into its base: "
                f"hf-quant quantize ADAPTER --output FILE{file_format.suffix}."
            )
        if dense is not None or dtype != "auto":
            raise HfQuantError(
                f"{checkpoint} is an adapter, which is only rescaled; leave out --dense, --packed and --dtype."
            )
        _convert_adapter(adapter, output, overwrite, as_json)
    elif file_format is not None:
        if dense or dtype != "auto":
            raise HfQuantError(
                f"A {file_format.title} file holds the weights as they are; leave out --dense and --dtype."
            )
        file = file_format.write(source, output, overwrite, progress=not as_json)
        if as_json:
            show_json({"output": str(file.path), "format": file_format.name, "portable": True, **file.details()})
        else:
            show(file)
    else:
        _convert_to_folder(source, output, dense, dtype, overwrite, as_json)


def _convert_to_folder(
    source: "CheckpointSource", output: Path, dense: bool | None, dtype: str, overwrite: bool, as_json: bool
) -> None:
    from hf_quant_plugin.write.saving import conversion
    from hf_quant_plugin.write.saving.card.model_card import write_card

    name = output.resolve().name
    done = conversion.convert(
        source, output, dense, overwrite, lambda folder, model, made: write_card(folder, name, model, made), dtype=dtype
    )
    if as_json:
        show_json({"output": str(done.output), "format": done.format, "portable": done.portable})
    else:
        readers = "" if done.portable else " Only this plugin reads it; --dense writes a model that all can read."
        show(f"Saved to {output} ({done.format}).{readers}")


def _convert_adapter(source: "AdapterSource", output: Path, overwrite: bool, as_json: bool) -> None:
    from hf_quant_plugin.write.saving.adapter_conversion import convert_adapter

    done = convert_adapter(source, output, overwrite)
    if as_json:
        show_json({"output": str(done.output), "format": "adapter", "portable": True, "rescaled": done.rescaled})
    elif done.rescaled:
        show(f"Saved to {output}, rescaled for {source.base.name}. Use it with that checkpoint only.")
    else:
        show(f"Saved to {output}. The adapter needs no rescaling for {source.base.name}, so its tensors are unchanged.")


def _is_recipe(source: str) -> bool:
    """Whether the argument of `inspect` is a preset, a recipe file or the text of a recipe, and not a checkpoint."""
    from hf_quant_plugin.formats.presets import PRESETS

    if os.path.isdir(source):  # noqa: PTH112 (unlike Path, this takes text that cannot be a path)
        return False
    if os.path.isfile(source):  # noqa: PTH113
        return not source.endswith((*_WEIGHT_SUFFIXES, ".index.json"))
    return source.upper() in PRESETS or source.lower().endswith(_RECIPE_SUFFIXES) or ":" in source[2:]


def _inspect_recipe(source: str, as_json: bool) -> None:
    import yaml

    from hf_quant_plugin.make.recipes.load_recipe import load_recipe

    text = load_recipe(source).to_yaml()
    if as_json:
        show_json(yaml.safe_load(text))
    else:
        show(f"{text}# `hf-quant quantize MODEL --recipe RECIPE --dry-run` shows what this does to a model.")
