"""The YAML metadata of a model card: licence, lineage, tags and scores."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from huggingface_hub import EvalResult, ModelCardData

from hf_quant_plugin.checkpoint.adapter_source import AdapterSource
from hf_quant_plugin.checkpoint.provenance import Provenance
from hf_quant_plugin.checkpoint.report import Report
from hf_quant_plugin.checkpoint.task_scores import TaskScore
from hf_quant_plugin.utils.wording import hub_id
from hf_quant_plugin.write.saving.card.markdown import one_line

_INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag")
#: These tags of a base model speak of files that the quantized one does not have.
_OTHER_FORMATS = re.compile(
    r"onnx|gguf|mlx|openvino|coreml|transformers\.js|tf|jax|rust|tflite|pytorch|safetensors", re.IGNORECASE
)
#: These tags mark an adapter or the base's own lineage. The Hub would take them for the quantized model's.
_OTHER_LINEAGE = re.compile(r"base_model:.*|peft|q?lora|dora|adapter", re.IGNORECASE)


def inherited_metadata(provenance: Provenance) -> dict[str, Any]:
    """The metadata of the card that the new card inherits from: the first among its sources that has a licence.

    The licence of the checkpoint that a model was read from applies even if its weights have changed.
    """
    merged_into = provenance.base.base if isinstance(provenance.base, AdapterSource) else None
    for source in (merged_into, provenance.source, provenance.base):
        if source is not None and (data := source.card_data).get("license"):
            return data
    return provenance.source.card_data if provenance.source else {}


def _words(value: Any) -> list[str]:
    """The strings in a field of someone else's card, each cut to one short line."""
    items = value if isinstance(value, list) else [value]
    return [one_line(item)[:500] for item in items[:200] if isinstance(item, str) and one_line(item)]


def card_metadata(report: Report, inherited: dict[str, Any], tags: Sequence[str], packed: bool) -> ModelCardData:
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


def eval_results(scored: Sequence[tuple[str | None, TaskScore]]) -> Iterator[EvalResult]:
    """The entries of the card's `model-index`. Each score comes with the name of its file, if there are several."""
    for file_name, score in scored:
        metric = score.metric.partition(",")[0]
        figures = {
            "": score.value,
            "_stderr": score.stderr,
            "_recovery": score.recovery,
            "_recovery_stderr": score.recovery_stderr,
        }
        title = f"{score.task} {score.metric}" + (f" of {file_name}" if file_name else "")
        for ending, value in figures.items():
            if value is not None:
                yield EvalResult(
                    task_type="text-generation",
                    dataset_type=hub_id(score.dataset) or re.sub(r"[^\w.-]", "_", score.task, flags=re.ASCII),
                    dataset_name=one_line(score.dataset or score.task),
                    dataset_config=one_line(score.dataset_config or "") or None,
                    metric_type=one_line(metric + ending),
                    metric_name=one_line(title + ending.replace("_", ", ")),
                    metric_args=None if score.shots is None else {"num_few_shot": score.shots},
                    metric_value=value,
                )
