"""Measuring a checkpoint against its base model."""

import math
import warnings
from os import PathLike, fspath
from typing import Any

import torch
from torch import nn

from hf_quant_plugin.checkpoint.report import Report
from hf_quant_plugin.data.batches import text_config, to_batches
from hf_quant_plugin.data.rows import find_tokenizer
from hf_quant_plugin.errors import FallbackWarning, HfQuantError
from hf_quant_plugin.evaluation.quality import Quality
from hf_quant_plugin.evaluation.samples import Text
from hf_quant_plugin.evaluation.scores import Streamed, compare
from hf_quant_plugin.hub import bases
from hf_quant_plugin.hub.source import Source
from hf_quant_plugin.loading.streaming import open_streamed
from hf_quant_plugin.utils.options import Options
from hf_quant_plugin.utils.progress import Progress

Model = str | PathLike[str] | nn.Module


def evaluate(
    checkpoint: Model,
    base_model: Model | None = None,
    *,
    dataset: Any = None,
    tokenizer: Any = None,
    num_samples: int | None = None,
    max_length: int | None = None,
    device: str | torch.device | None = None,
    progress: bool = True,
    revision: str | None = None,
    token: str | bool | None = None,
    trust_remote_code: bool = False,
) -> Quality:
    """KL divergence, perplexity and top-1 agreement of a checkpoint against its base, computed in float32.

    Each model is a Hub id, a folder or a model in memory; the first two are read one block at a time. Left out,
    `base_model` is the one that the checkpoint's report or card names. `dataset` takes the forms that `quantize`
    does, of which 16 rows of 512 tokens are used by default; left out, it is a few built-in passages.
    """
    options = Options(None, tokenizer, num_samples, max_length, device=device, progress=progress)
    base: Source | nn.Module | None
    if isinstance(checkpoint, nn.Module):
        model: Source | nn.Module = checkpoint
        home = bases.home_of(checkpoint, token, trust_remote_code)
        report = getattr(checkpoint, "quantization_report", None) or (bases.read_report(home) if home else None)
        base = None if base_model is not None else bases.base_of_model(checkpoint, token, trust_remote_code)
    else:
        model = Source(fspath(checkpoint), revision, token, trust_remote_code)
        report, base = bases.read_report(model), None if base_model is not None else bases.find_base(model)
    if base_model is not None:
        hub = (None, token, trust_remote_code)
        base = base_model if isinstance(base_model, nn.Module) else Source(fspath(base_model), *hub)
    if base is None:
        message = "The base model is unknown, so there is no KL; name it with --base-model (base_model=...)."
        warnings.warn(message, FallbackWarning, stacklevel=2)
    opened = open_model(model, base)
    return measure(
        opened, base, Text(dataset, None, num_samples, max_length), _tokenizer(options, model, base), report, options
    )


def open_model(model: Source | nn.Module, base: Source | nn.Module | None = None) -> Streamed:
    """`base` supplies the config of a Neural Compressor folder that has none."""
    if isinstance(model, nn.Module):
        return Streamed(model, None)
    return open_streamed(model.name, base_model=getattr(base, "name", None), **model.pinned_arguments)


def measure(
    model: Streamed,
    base: Source | nn.Module | None,
    text: Text,
    tokenizer: Any,
    report: Report | None,
    options: Options,
) -> Quality:
    """Raises UnsupportedError if the model has no inputs or outputs to measure on."""
    reference = None if base is None else open_model(base)
    if reference is not None:
        sizes = [getattr(text_config(opened.model), "vocab_size", None) for opened in (model, reference)]
        if sizes[0] != sizes[1]:
            raise HfQuantError(
                f"The checkpoint has a vocabulary of {sizes[0]} and the base model one of {sizes[1]}. "
                "Name the model that it was made from with --base-model (base_model=...)."
            )
    rows, phrase = text.choose(model.model, tokenizer, report)
    scores = compare(model, reference, to_batches(rows, model.model), options.device, Progress(options.progress))
    figures = {name: getattr(scores, name) for name in ("kl", "perplexity", "base_perplexity", "top1")}
    kept: dict[str, Any] = {
        name: max(value, 0.0) for name, value in figures.items() if value is not None and math.isfinite(value)
    }
    finite = all(value is None or name in kept or name == "base_perplexity" for name, value in figures.items())
    base_id = base.hub_id if isinstance(base, Source) else None
    return Quality(**kept, finite=finite, base_model=base_id, tokens=scores.tokens, rows=len(rows), text=phrase)


def tokenizer_of(model: Source | nn.Module, options: Options) -> Any:
    """The one that the options name, or else the model's own, or None."""
    if isinstance(model, nn.Module):
        return find_tokenizer(model, options)
    return model.tokenizer() if options.tokenizer is None else find_tokenizer(nn.Module(), options)


def _tokenizer(options: Options, *models: Source | nn.Module | None) -> Any:
    found = (tokenizer_of(model, options) for model in models if model is not None)
    return next((tokenizer for tokenizer in found if tokenizer is not None), None)
