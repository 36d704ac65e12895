"""Batches of calibration data, which are dicts of the keyword arguments for a model's `forward`."""

import hashlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hf_quant_plugin.errors import DataError
from hf_quant_plugin.modeling.embeddings import language_model, text_config
from hf_quant_plugin.modeling.model_inputs import accepts

Batch = dict[str, Tensor]

#: The tensors with one entry per token, which can be cut and stacked like the tokens.
TEXT_KEYS = frozenset({"input_ids", "attention_mask", "token_type_ids", "decoder_input_ids"})
#: No model takes these keys. They hold the ids of a clip's text, and mark a chat that awaits its answer.
TRANSCRIPT, ANSWER = "transcript_ids", "awaits_answer"
_PROBE_TOKENS = 24


def longest_row(model: nn.Module, wanted: int) -> int:
    """The number of tokens to cut rows to: `wanted`, or fewer if the model has fewer positions."""
    config = text_config(model)
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_target_positions", None)
    if not isinstance(limit, int) or limit < 1:
        return wanted
    # RoBERTa and its kin count positions from after the padding index.
    tables = [m for name, m in model.named_modules() if name.endswith("position_embeddings")]
    return min([wanted, limit, *(limit - 1 - m.padding_idx for m in tables if getattr(m, "padding_idx", None))])


def to_batches(rows: Sequence[Batch], model: nn.Module, tokens_per_batch: int = 1024) -> list[Batch]:
    """The rows as batches, in which text rows of equal length are stacked.

    Nothing is padded, so no padding gets into the statistics.
    """
    model = language_model(model)
    batches: list[list[Batch]] = []
    open_batch: dict[Any, list[Batch]] = {}
    for row in rows:
        check_ids(row, model)
        row = _with_decoder_ids({key: row[key] for key in row if key not in (TRANSCRIPT, ANSWER)}, model)
        form = tuple((key, tensor.shape) for key, tensor in row.items())
        room = tokens_per_batch // row["input_ids"].numel() if row.keys() <= TEXT_KEYS else 0
        if form not in open_batch or len(open_batch[form]) >= room:
            batches.append([])
            open_batch[form] = batches[-1]
        open_batch[form].append(row)
    return [{key: torch.cat([row[key] for row in group]) for key in group[0]} for group in batches]


def check_ids(row: Batch, model: nn.Module) -> None:
    """Raise DataError if a row has a token id outside the model's vocabulary."""
    size, ids = getattr(text_config(model), "vocab_size", None), row.get("input_ids")
    if size and ids is not None and not 0 <= ids.min() <= ids.max() < size:
        worst = ids.min() if ids.min() < 0 else ids.max()
        raise DataError(
            f"The token id {worst} is outside the model's vocabulary of {size}. Use the model's own tokenizer."
        )


def needs_output(row: Batch, model: nn.Module) -> bool:
    """Whether a row needs the model's own answer appended, so that the decoder has a sequence to read."""
    model = language_model(model)
    if "decoder_input_ids" in row or not getattr(model, "can_generate", bool)():
        return False
    if not getattr(model.config, "is_encoder_decoder", False) or hasattr(model.config, "canvas_length"):
        return ANSWER in row
    return "input_ids" not in row or accepts(model, "input_ids")


def _with_decoder_ids(row: Batch, model: nn.Module) -> Batch:
    """The row with `decoder_input_ids` added, if the model needs them and the row has none.

    The decoder then reads the same text as the encoder, or only its start token.
    """
    if not accepts(model, "decoder_input_ids") or "decoder_input_ids" in row:
        return row
    config: Any = model.config
    first = next(iter(row.values()))
    ids = row.get("input_ids", torch.empty(len(first), 0, dtype=torch.long))
    if canvas := getattr(config, "canvas_length", None):
        return {**row, "decoder_input_ids": ids[:, -canvas:]}
    start = torch.full((len(ids), 1), getattr(config, "decoder_start_token_id", None) or 0)
    completed = {**row, "decoder_input_ids": torch.cat([start, ids[:, :-1]], 1)}
    if not accepts(model, "input_ids") and len(row) > 1:
        completed.pop("input_ids", None)  # The ids are a transcript beside audio.
    return completed


def random_ids(model: nn.Module) -> list[Batch]:
    """One short row of random token ids, for checking a run that has no data."""
    size = getattr(text_config(model), "vocab_size", None)
    if size is None or not accepts(model, "input_ids"):
        raise DataError(f"{type(model).__name__} reads no text, and the recipe needed no data")
    shape, generator = (1, longest_row(model, 16)), torch.Generator().manual_seed(0)
    # Special tokens, such as those that stand for images, lie at the ends of a vocabulary.
    return [{"input_ids": torch.randint(size // 4, size // 2, shape, generator=generator)}]


def probes(batches: Sequence[Batch]) -> list[Batch]:
    """One small batch for each kind of input in the data, such as text alone and text with images."""
    kinds: dict[frozenset[str], Batch] = {}
    for batch in sorted(batches, key=lambda batch: -min(next(iter(batch.values())).shape[-1], _PROBE_TOKENS)):
        kinds.setdefault(frozenset(batch), batch)
    return [
        {key: tensor[:1, :_PROBE_TOKENS] for key, tensor in batch.items()} if keys <= TEXT_KEYS else batch
        for keys, batch in sorted(kinds.items(), key=lambda kind: -len(kind[0]))
    ]


def call(model: nn.Module, batch: Batch, device: torch.device) -> Any:
    """Run a float32 model on a batch and return its output, with the key-value cache turned off."""
    inputs: dict[str, Any] = {
        k: t.to(device, torch.float32 if t.is_floating_point() else None) for k, t in batch.items()
    }
    if accepts(model, "use_cache") or hasattr(text_config(model), "use_cache"):
        inputs["use_cache"] = False
    return model(**inputs) if hasattr(model, "config") else model(*(inputs[key] for key in batch))


def count_tokens(batch: Batch) -> int:
    """The number of tokens in a batch, which is 0 if it has only images or audio."""
    ids = batch.get("input_ids", batch.get("decoder_input_ids"))
    return 0 if ids is None else ids.numel()


def digest(batches: Sequence[Batch]) -> str:
    """The SHA-256 of the batches' names, shapes and values, by which a run recognises its data."""
    total = hashlib.sha256()
    for batch in batches:
        for key, tensor in sorted(batch.items()):
            total.update(f"{key}{tuple(tensor.shape)}".encode())
            total.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes())
    return total.hexdigest()
