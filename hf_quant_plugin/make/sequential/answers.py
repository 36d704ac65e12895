"""Completing calibration or evaluation rows with the model's own output, so that a decoder reads a real sequence."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_quant_plugin.errors import HfQuantError
from hf_quant_plugin.kernels.devices import CPU, device_for
from hf_quant_plugin.make.data.batches import ANSWER, TRANSCRIPT, Batch, longest_row
from hf_quant_plugin.make.sequential.lazy_weights import LazyWeights, WeightReader, isolated
from hf_quant_plugin.modeling.cache_size import cache_values_per_token
from hf_quant_plugin.modeling.embeddings import language_model, text_config
from hf_quant_plugin.utils.memory import is_out_of_memory
from hf_quant_plugin.utils.progress import Progress

#: The longest answer.
_MOST_TOKENS = 128
#: The shortest answer to a text, which a model may otherwise answer with one word.
_LEAST_TOKENS = 16


def generate_answers(
    model: nn.Module,
    rows: Mapping[int, Batch],
    length: int,
    device: torch.device,
    source: WeightReader | None,
    progress: Progress,
) -> tuple[dict[int, Tensor], list[str]]:
    """The decoder's whole greedy sequence for each row, by the row's index, and the fallbacks to report.

    If the model cannot answer one of the rows, no answers are returned, and a fallback says why.
    """
    length = longest_row(model, length)
    answers = {}
    if not _fits(model, device):
        device = CPU
    try:
        if not _fits(model, device):
            raise MemoryError("it does not fit in memory as a whole")
        with _generating(model, length, 0, device, source), progress.stage("Answering the rows", len(rows)) as advance:
            for index, row in rows.items():
                answers[index] = _greedy_answer(language_model(model), row, length, device)
                advance(1)
    except HfQuantError:
        raise
    except Exception as error:  # Each model's `generate` has its own demands.
        if is_out_of_memory(error) and not device_for(device).is_host:
            raise  # The caller goes on with the CPU.
        cause = f"The model could not answer the rows ({error!s:.200})"
        return {}, [
            f"{cause}, so its decoder read only their text or its start token. Give rows with decoder_input_ids."
        ]
    return answers, []


def _fits(model: nn.Module, device: torch.device) -> bool:
    """Whether a device has room for those of a model's Parameters that it does not hold already."""
    place = torch.empty(0, device=device).device  # This has an index, as the Parameters' devices do.
    absent = sum(parameter.nbytes for parameter in model.parameters() if parameter.device != place)
    return absent <= 0.9 * device_for(device).free_memory()


@contextmanager
def _generating(
    model: nn.Module, tokens: int, seed: int, device: torch.device, source: WeightReader | None
) -> Iterator[None]:
    """A context in which the model can generate with a key-value cache of `tokens` tokens.

    On a CPU the weights are widened to float32 if memory allows, since 16-bit products are slow on most CPUs.
    """
    values = sum(p.numel() for p in model.parameters()) + cache_values_per_token(text_config(model)) * tokens
    widen = device_for(device).is_host and 5 * values < device_for(device).free_memory()
    with isolated(device, seed), LazyWeights(model, device, source, torch.float32 if widen else None):
        yield


@contextmanager
def _without_length_limits(model: PreTrainedModel) -> Iterator[None]:
    """A context in which a model has no limits on its total length, which Whisper would add to those of a call."""
    own = model.generation_config
    model.generation_config = copy(own)
    model.generation_config.max_length = model.generation_config.min_length = None
    try:
        yield
    finally:
        model.generation_config = own


def _greedy_answer(model: PreTrainedModel, row: Batch, length: int, device: torch.device) -> Tensor:
    """The `[1, length]` ids that the decoder reads for one row: its prompt, then its answer or the row's transcript."""
    dtype = model.dtype
    given = {key: tensor for key, tensor in row.items() if key not in (TRANSCRIPT, ANSWER)}
    inputs = {key: tensor.to(device, dtype if tensor.is_floating_point() else None) for key, tensor in given.items()}
    # A transcript needs only the tokens that the model starts with, such as Whisper's for the language and the task.
    most = 1 if TRANSCRIPT in row else max(min(_MOST_TOKENS, length - 4), 1)
    least = min(_LEAST_TOKENS, most) if row.keys() <= {"input_ids", "attention_mask"} else 0
    options = {"do_sample": False, "num_beams": 1, "use_cache": True, "return_dict_in_generate": True}
    # transformers logs a line for each row that has both kinds of limit.
    limits = {"max_new_tokens": most, "max_length": None, "min_new_tokens": least, "min_length": None}
    with _without_length_limits(model):
        ids = model.generate(**inputs, **limits, **options)["sequences"].cpu()
    if TRANSCRIPT in row:
        ids = torch.cat([ids[:, :-1], row[TRANSCRIPT]], 1)
    return ids[:, :length] if model.config.is_encoder_decoder else ids


def with_answers(model: nn.Module, rows: Sequence[Batch], answers: Mapping[int, Tensor]) -> list[Batch]:
    """Copies of the rows in which the decoder reads the `answers`, which are keyed by their row's index.

    An encoder-decoder gets them as `decoder_input_ids`. Another model gets them as `input_ids`, with its masks extended
    to match.
    """
    completed = [{key: row[key] for key in row if key not in (TRANSCRIPT, ANSWER)} for row in rows]
    for index, ids in answers.items():
        row = completed[index]
        if language_model(model).config.is_encoder_decoder:
            row["decoder_input_ids"] = ids
            continue
        prompt_shape = row["input_ids"].shape
        for key in [key for key in row if row[key].shape == prompt_shape and key.endswith(("mask", "type_ids"))]:
            filler = 1 if key == "attention_mask" else 0
            row[key] = nn.functional.pad(row[key], (0, ids.shape[1] - prompt_shape[1]), value=filler)
        row["input_ids"] = ids
    return completed
