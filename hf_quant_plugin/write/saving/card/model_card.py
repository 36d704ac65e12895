"""Writing the model card: README.md and its plot."""

import math
import re
import shlex
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, ModelCardData
from transformers import PreTrainedModel

from hf_quant_plugin.checkpoint.adapter_source import AdapterSource
from hf_quant_plugin.checkpoint.auxiliary import CARD
from hf_quant_plugin.checkpoint.inspection import CheckpointInfo, inspect_checkpoint
from hf_quant_plugin.checkpoint.provenance import Provenance
from hf_quant_plugin.checkpoint.quality import Quality
from hf_quant_plugin.checkpoint.quantization_config import is_portable
from hf_quant_plugin.checkpoint.report import FOLD_COMMAND, Report
from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.errors import UnsupportedError
from hf_quant_plugin.formats.compressed_tensors import METHOD, CompressedConfig
from hf_quant_plugin.loading.history import has_own_code
from hf_quant_plugin.nn.embedding import PackedEmbedding
from hf_quant_plugin.utils.files import replace_file
from hf_quant_plugin.utils.wording import hub_id, size_text, some
from hf_quant_plugin.write.runtimes.file_format import ExportedFile
from hf_quant_plugin.write.runtimes.own_loader import loads_without_plugin
from hf_quant_plugin.write.runtimes.table import servers
from hf_quant_plugin.write.saving.card import markdown, plot, snippets
from hf_quant_plugin.write.saving.card.markdown import one_line
from hf_quant_plugin.write.saving.ownership import PLOT, has_edited_card, sealed

#: The plot of a repository's files for a runtime.
_CURVE = "size_against_kl.png"
_INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag")
#: These tags of a base model speak of files that the quantized one does not have.
_OTHER_FORMATS = re.compile(
    r"onnx|gguf|mlx|openvino|coreml|transformers\.js|tf|jax|rust|tflite|pytorch|safetensors", re.IGNORECASE
)
#: These tags mark an adapter or the base's own lineage. The Hub would take them for the quantized model's.
_OTHER_LINEAGE = re.compile(r"base_model:.*|peft|q?lora|dora|adapter", re.IGNORECASE)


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
    inherited = _inherited_metadata(provenance) if provenance.report else {}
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
    data = _metadata(report, inherited, tags, packed=config is not None)
    library, tag = snippets.library_of(model, checkpoint)
    data.library_name = library
    data.pipeline_tag = data.pipeline_tag or tag
    if file:
        data.library_name = file.format.name
        data.tags = [file.format.name, *(tag for tag in data.tags or () if tag != METHOD)]
    others = [str(listed["name"]) for listed in report.gguf_files if listed["name"] != file_name] if file else []
    points = _curve_points(report) if file else []
    if points[1:]:
        replace_file(folder / _CURVE, plot.draw_curve(points))
    kinds = {"output": "output on the calibration data", "weight": "weight"}
    text = markdown.render(
        "card.md.jinja",
        title=name.rpartition("/")[2],
        base_id=hub_id(report.base_model),
        merged_into=hub_id(report.merged_into),
        folds=checkpoint.folds(),
        licence=data.license_name or (", ".join(data.license) if isinstance(data.license, list) else data.license),
        report=report,
        quality=Quality.of(report),
        groups=info.groups,
        schemes=_schemes(info),
        size_before=size_text(report.bytes_before) if report.bytes_before else "",
        size_after=size_text(file.file_bytes if file else info.file_bytes),
        file=file,
        files=report.gguf_files if file else [],
        curve=_CURVE if points[1:] else None,
        recipe_beside=recipe_beside,
        repo_id=hub_id(name),
        size_text=size_text,
        fold_command=FOLD_COMMAND,
        file_commands=file.commands(name, one_line(file.path.name), others) if file else {},
        portable=is_portable(config),
        loads_without_plugin=loads_without_plugin(model, config),
        stock_refusal=config.stock_refusal if config else None,
        has_tables=any(isinstance(module, PackedEmbedding) for module in model.modules()),
        widths=bool(widths),
        has_experts=any(getattr(module, "routed", False) for module in model.modules()),
        python=snippets.usage(name, model, checkpoint),
        servers=_server_sections(name, model, config),
        calibration=_calibration(report),
        dense=by_kind(info.skipped),
        kv_cache=info.kv_cache,
        plot=PLOT if series else None,
        measured_on=", or else its ".join(kinds[kind] for kind in sorted({la.measured_on for la in report.layers})),
        command=command,
        command_notes=command_notes,
    )
    card = ModelCard(f"---\n{data.to_yaml()}\n---\n\n{text}")
    replace_file(folder / CARD, sealed(card.content))


def _curve_points(report: Report) -> list[tuple[int, float, str]]:
    """The size, the KL and the name of each of a repository's files that was measured on the report's text."""
    quality = Quality.of(report)
    alike = (listed for listed in report.gguf_files if quality and listed.get("text") == quality.text)
    points = ((listed["file_bytes"], listed["kl"], listed["name"]) for listed in alike)
    return [(size, kl, name) for size, kl, name in points if size and kl is not None and 0 < kl < math.inf]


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


def _schemes(info: CheckpointInfo) -> str:
    """The words with which the card's first sentence names the checkpoint's schemes."""
    schemes = dict.fromkeys(group.scheme for group in info.groups)
    if len(schemes) <= 3:
        return " and ".join(schemes)
    return f"{info.bits_per_weight:.2f} bits per parameter, with a scheme for each layer,"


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


def _inherited_metadata(provenance: Provenance) -> dict[str, Any]:
    """The metadata of the card that the new card inherits from: the first among its sources that has a licence.

    The licence of the checkpoint that a model was read from applies even if its weights have changed.
    """
    merged_into = provenance.base.base if isinstance(provenance.base, AdapterSource) else None
    for source in (merged_into, provenance.source, provenance.base):
        if source is not None and (data := source.card_data).get("license"):
            return data
    return provenance.source.card_data if provenance.source else {}


def by_kind(names: list[str]) -> str:
    """A short list of layers as text, in which names that differ only by their indices are given once, with a count."""
    kinds: dict[str, list[str]] = defaultdict(list)
    for name in names:
        kinds[re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name)].append(name)
    labels = [members[0] if len(members) == 1 else f"{kind} ({len(members)})" for kind, members in kinds.items()]
    return some(labels, 8) if labels else ""


def _words(value: Any) -> list[str]:
    """The strings in a field of someone else's card, each cut to one short line."""
    items = value if isinstance(value, list) else [value]
    return [one_line(item)[:500] for item in items[:200] if isinstance(item, str) and one_line(item)]


def _metadata(report: Report, inherited: dict[str, Any], tags: Sequence[str], packed: bool) -> ModelCardData:
    """The YAML metadata of the card."""
    found = {key: words for key in _INHERITED if (words := _words(inherited.get(key)))}
    fields: dict[str, Any] = {key: words if len(words) > 1 else words[0] for key, words in found.items()}
    inherited_tags = _words(inherited.get("tags"))
    kept = [tag for tag in inherited_tags if not (_OTHER_FORMATS.fullmatch(tag) or _OTHER_LINEAGE.fullmatch(tag))]
    base_model, relation = _lineage(report, packed)
    dataset = str(report.data.name).partition(":")[0] if report.data and report.data.source == "hub" else None
    return ModelCardData(
        base_model=base_model,
        base_model_relation=relation,
        tags=[*kept, *_words([*tags, (report.preset or "").lower(), "hf-quant-plugin"])],
        datasets=_words(dataset) or None,
        **fields,
    )


def _lineage(report: Report, packed: bool) -> tuple[str | None, str | None]:
    """The card's `base_model` and `base_model_relation`.

    With an adapter merged in, the model is a quantization of that adapter, and a fine-tune of the untuned model.
    """
    if base_model := hub_id(report.base_model):
        return base_model, "quantized" if packed else None
    untuned = hub_id(report.merged_into)
    return untuned, "finetune" if untuned else None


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
