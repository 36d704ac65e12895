"""Writing the model card: README.md and its plot."""

import re
import shlex
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard
from transformers import PreTrainedModel

from hf_quant_plugin.checkpoint.auxiliary import CARD
from hf_quant_plugin.checkpoint.inspection import CheckpointInfo, inspect_checkpoint
from hf_quant_plugin.checkpoint.provenance import Provenance, source_notes
from hf_quant_plugin.checkpoint.quality import CLOSENESS, Quality
from hf_quant_plugin.checkpoint.quantization_config import is_portable
from hf_quant_plugin.checkpoint.report import FOLD_COMMAND, Report, method_title
from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.checkpoint.task_scores import TaskScore
from hf_quant_plugin.errors import UnsupportedError
from hf_quant_plugin.formats.compressed_tensors import METHOD, CompressedConfig
from hf_quant_plugin.loading.history import has_own_code
from hf_quant_plugin.modeling.cache_size import cache_values_per_token
from hf_quant_plugin.modeling.embeddings import language_model, text_config
from hf_quant_plugin.nn.embedding import PackedEmbedding
from hf_quant_plugin.utils.files import replace_file
from hf_quant_plugin.utils.wording import hub_id, size_text, some
from hf_quant_plugin.write.runtimes.file_format import ExportedFile
from hf_quant_plugin.write.runtimes.own_loader import loads_without_plugin
from hf_quant_plugin.write.runtimes.table import servers
from hf_quant_plugin.write.saving.card import listed_files, markdown, metadata, plot, snippets
from hf_quant_plugin.write.saving.card.listed_files import ListedFile
from hf_quant_plugin.write.saving.card.markdown import one_line
from hf_quant_plugin.write.saving.ownership import PLOT, has_edited_card, sealed

#: The plot of a repository's files for a runtime.
_CURVE = "size_against_kl.png"
#: The card gives the memory for a context of this many tokens, if the model takes so many.
_CONTEXT = 4096


def recipe_beside(file_name: str) -> str:
    """The path in a repository of the recipe of a runtime's file that the card only lists."""
    return f"recipes/{Path(file_name).stem}.yaml"


def write_card(
    folder: Path,
    name: str,
    model: PreTrainedModel,
    provenance: Provenance,
    tags: Sequence[str] = (),
    file: ExportedFile | None = None,
) -> None:
    """Write the model card of a saved checkpoint that has a report. A card that the user wrote or edited stays.

    `name` is what users will pass to `from_pretrained`, and `model` may be on the meta device. If `file` is given, the
    card describes that file, which was exported from the folder.
    """
    if has_edited_card(folder):
        return
    # The card that is about to be replaced may be the one to inherit from.
    inherited = metadata.inherited_metadata(provenance) if provenance.report else {}
    if (folder / CARD).exists():
        (folder / CARD).unlink()
        (folder / PLOT).unlink(missing_ok=True)
    if provenance.report is None:
        return
    report = provenance.report.without_local_names()
    checkpoint = CheckpointSource.of(folder)
    config = stored_config(checkpoint)
    info = inspect_checkpoint(checkpoint)
    widths = plot.width_series(info.layers)
    if series := plot.error_series({layer.name: layer.error for layer in report.layers}):
        replace_file(folder / PLOT, plot.draw(series, widths))
    file_name = file.path.name if file else None
    command, command_notes = snippets.reproduce(report, model, file_name) if report.modifiers else (None, None)
    if config is not None:
        tags = [*tags, METHOD, "quantized"]
    data = metadata.card_metadata(report, inherited, tags, packed=config is not None)
    library, tag = snippets.library_of(model, checkpoint)
    data.library_name = library
    data.pipeline_tag = data.pipeline_tag or tag
    if file:
        data.library_name = file.format.name
        data.tags = [file.format.name, *(tag for tag in data.tags or () if tag != METHOD)]
    quality = Quality.of(report)
    files = [ListedFile.model_validate(entry) for entry in report.gguf_files] if file else []
    title = name.rpartition("/")[2]
    if scored := _task_scores(quality, files):
        data.model_name, data.eval_results = one_line(title), list(metadata.eval_results(scored))
    file_bytes = file.file_bytes if file else info.file_bytes
    context, cache_bytes = _context_and_cache(model)
    kinds = {"output": "output on the calibration data", "weight": "weight"}
    text = markdown.render(
        "card.md.jinja",
        title=title,
        base_id=hub_id(report.base_model),
        merged_into=hub_id(report.merged_into),
        licence=data.license_name or (", ".join(data.license) if isinstance(data.license, list) else data.license),
        report=report,
        source_notes=source_notes(report),
        widths_text=_widths_text(info),
        file_bytes=file_bytes,
        share=file_bytes / report.bytes_before if report.bytes_before else None,
        size_text=lambda count: size_text(count) if count else "",
        memory_text=lambda count: size_text(count + cache_bytes) if count else "",
        context=context,
        quality=quality,
        closeness_bands=CLOSENESS,
        scored=scored,
        **_file_values(folder, name, file, files, quality),
        python=snippets.usage(name, model, checkpoint),
        portable=is_portable(config),
        loads_without_plugin=loads_without_plugin(model, config),
        stock_refusal=config.stock_refusal if config else None,
        servers=_server_sections(name, model, config),
        groups=info.groups,
        methods=dict.fromkeys(map(method_title, report.modifiers)),
        calibration=_calibration(report),
        folds=checkpoint.folds(),
        fold_command=FOLD_COMMAND,
        has_tables=any(isinstance(module, PackedEmbedding) for module in model.modules()),
        dense=by_kind(info.skipped),
        kv_cache=info.kv_cache,
        plot=PLOT if series else None,
        has_widths=bool(widths),
        has_experts=any(getattr(module, "routed", False) for module in model.modules()),
        measured_on=", or else its ".join(kinds[kind] for kind in sorted({la.measured_on for la in report.layers})),
        command=command,
        command_notes=command_notes,
    )
    card = ModelCard(f"---\n{data.to_yaml()}\n---\n\n{text}")
    replace_file(folder / CARD, sealed(card.content))


def _file_values(
    folder: Path, repo_id: str, file: ExportedFile | None, files: list[ListedFile], quality: Quality | None
) -> dict[str, Any]:
    """The card's values about a runtime's files. Their KL is plotted against their size if there are several."""
    comparable = listed_files.comparable(files, quality)
    points = [(each.file_bytes or 0, each.kl, each.name) for each in comparable if each.kl]
    if points[1:]:
        replace_file(folder / _CURVE, plot.draw_curve(points))
    advised = listed_files.advised(comparable)
    commands = {}
    if file is not None:
        shown = file.path.name if advised is None else advised.name
        commands = file.commands(repo_id, one_line(shown), [each.name for each in files if each.name != shown])
    return {
        "file": file,
        "files": files,
        "advised": advised,
        "file_commands": commands,
        "curve": _CURVE if points[1:] else None,
        "recipe_beside": recipe_beside,
        "repo_id": hub_id(repo_id),
    }


def _task_scores(quality: Quality | None, files: list[ListedFile]) -> list[tuple[str | None, TaskScore]]:
    """The scores on tasks, in the order of the tasks. If there are several files, each score has its file's name."""
    if len(files) < 2:
        return [(None, score) for score in quality.task_scores] if quality else []
    scored = [(file.name, score) for file in files for score in file.task_scores]
    return sorted(scored, key=lambda pair: (pair[1].task, pair[1].metric))


def _context_and_cache(model: PreTrainedModel) -> tuple[int | None, int]:
    """The number of tokens for which the card gives the memory, and the bytes of their key-value cache in 16 bits.

    For a model that caches nothing, these are None and 0.
    """
    config = text_config(model)
    if not (values := cache_values_per_token(config)) or not language_model(model).can_generate():
        return None, 0
    longest = getattr(config, "max_position_embeddings", None) or getattr(config, "max_target_positions", None)
    context = min(longest, _CONTEXT) if isinstance(longest, int) and longest > 0 else _CONTEXT
    return context, 2 * values * context


def _server_sections(name: str, model: PreTrainedModel, config: CompressedConfig | None) -> list[dict[str, Any]]:
    """The values of the card's section on each server: its title, its verdict and its command."""
    return [
        {
            "title": server.title,
            "how_checked": server.how_checked,
            "verdict": server.verdict(model, config),
            "command": shlex.join(server.command(one_line(name), has_own_code(model))),
        }
        for server in servers()
    ]


def _widths_text(info: CheckpointInfo) -> str:
    """The words with which the card's first sentence says what the model was quantized to."""
    schemes = {layer.scheme for layer in info.layers if layer.scheme}
    widths = sorted({scheme.weights.num_bits for scheme in schemes})
    text = f"{widths[0]}-bit weights" if len(widths) == 1 else f"{info.bits_per_weight:.1f} bits per weight on average"
    inputs = sorted({scheme.input_activations.num_bits for scheme in schemes if scheme.input_activations})
    return f"{text} and {inputs[0]}-bit activations" if inputs else text


def stored_config(checkpoint: CheckpointSource) -> CompressedConfig | None:
    """A checkpoint's compressed-tensors config, or None if the checkpoint is dense. Any other format is refused."""
    settings = checkpoint.declared.settings() if checkpoint.declared else None
    if isinstance(settings, CompressedConfig):
        return settings
    if not checkpoint.is_quantized:
        return None
    foreign = checkpoint.declared is not None and settings is None
    remedy = "upload it with `hf upload`" if foreign else "run `hf-quant convert --packed` on it first"
    raise UnsupportedError(f"{checkpoint.name} is not in the compressed-tensors format; {remedy}.")


def by_kind(names: list[str]) -> str:
    """A short list of layers as text, in which names that differ only by their indices are given once, with a count."""
    kinds: dict[str, list[str]] = defaultdict(list)
    for name in names:
        kinds[re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name)].append(name)
    labels = [members[0] if len(members) == 1 else f"{kind} ({len(members)})" for kind, members in kinds.items()]
    return some(labels, 8) if labels else ""


def _calibration(report: Report) -> str:
    """The words with which the card describes the calibration data."""
    data = report.data
    if data is None:
        return "none"
    general = "hf-quant-plugin's general text, which is model-written"
    kinds = {
        "hub": data.name,
        "file": "a local file",
        "general": general,
        "self-written": "text that the base model wrote",
    }
    tokens = f"{data.tokens:,} tokens in " if data.tokens else ""
    added = f" and {data.general_rows} of {general}" if data.general_rows else ""
    return f"{tokens}{data.own_rows} rows of {kinds.get(data.source, 'the data given')}{added}"
