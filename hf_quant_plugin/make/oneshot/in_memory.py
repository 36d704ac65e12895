"""Quantizing a model that is in memory."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from hf_quant_plugin.checkpoint.provenance import Provenance, credit
from hf_quant_plugin.checkpoint.report import Report
from hf_quant_plugin.checkpoint.unused import describe
from hf_quant_plugin.errors import HfQuantError, UnsupportedError
from hf_quant_plugin.loading.history import mark_changed, provenance_of, remember
from hf_quant_plugin.loading.state import LazyState
from hf_quant_plugin.make.calibration import runner
from hf_quant_plugin.make.calibration.inputs import prepare_data
from hf_quant_plugin.make.data.rows import find_tokenizer
from hf_quant_plugin.make.oneshot.installing import install
from hf_quant_plugin.make.oneshot.planning import Planner
from hf_quant_plugin.make.oneshot.sentence_models import is_sentence_model, transformer_of
from hf_quant_plugin.make.recipes.load_recipe import RecipeLike, load_recipe
from hf_quant_plugin.make.recipes.plan import Plan
from hf_quant_plugin.make.recipes.recipe import Recipe
from hf_quant_plugin.modeling.self_rescaling import rescaling_stopped
from hf_quant_plugin.nn.experts import fuse_experts, split_experts
from hf_quant_plugin.nn.linear import check_backend
from hf_quant_plugin.utils.options import Options
from hf_quant_plugin.utils.process import require_supported_transformers


def quantize(
    model: nn.Module,
    recipe: RecipeLike | None = None,
    *,
    dataset: Any = None,
    tokenizer: Any = None,
    num_samples: int | None = None,
    max_length: int | None = None,
    seed: int = 0,
    shuffle: bool = False,
    group_size: int | None = None,
    device: str | torch.device | None = None,
    backend: str = "auto",
    progress: bool = True,
    memory_budget: int | str | None = None,
    text_column: str | None = None,
    size: int | str | None = None,
    bits: float | None = None,
    embedding_bits: int | None = None,
    runtime: str | None = None,
    method: str | None = None,
    ignore: str | Sequence[str] | None = None,
    dtype: str | torch.dtype | None = None,
    fold: bool | None = None,
) -> Report:
    """Quantize a transformers model in place. If this raises, the model is unchanged.

    Args:
        model: Of a sentence-transformers model, the transformer within is quantized.
        recipe: A preset (`"W4A16"`, the default, `"W8A8"`, `"NVFP4"`, ...), or a path, text or dict with an
            llm-compressor recipe, a compressed-tensors config or a Neural Compressor `qconfig.json`.
        dataset: A Hub id, a file, a folder, a `datasets.Dataset`, or a list of strings, chats, images, clips, token
            ids or dicts of tensors.
            Left out, the model writes its own calibration text.
        text_column: The column of `dataset` that holds the text, the chats or the token ids. Left out, it is found.
        tokenizer: A tokenizer, a processor or a name. Left out, the one stored with the model is used.
        num_samples: How many rows to take: by default 128 of a data set, or 32 self-written ones.
        max_length: Rows are cut to this many tokens, 512 by default.
        group_size: Replaces the recipe's; -1 is one scale per output channel.
        device: Where each block is calibrated. The model stays where it is.
        progress: Whether to show progress and the report on standard error.
        memory_budget: Activations past this many bytes, or text such as "500MB", go to temporary files.
        size: In place of a recipe: the most that the saved weight files may take, such as "4GB". Each layer's width is
            chosen by its sensitivity, and the embedding and the head are packed too.
        bits: The same limit, as mean bits per parameter.
        embedding_bits: Pack the embedding and the head with this width.
        runtime: "vllm" or "llama.cpp", to keep to what that reads.
        method: "rtn", "gptq", "awq", "autoround" or "realign" (the default), for a preset or a size.
        ignore: Layers to leave dense: names, parts of names, wildcards or `re:` patterns.
        dtype: Cast the model to this first. Scales are stored in it.
        fold: Whether scales may be folded into the weights, after which only this plugin loads the dense model's
            adapters correctly. Left out, they are folded where that gains much.
    """
    if is_sentence_model(model):
        model = transformer_of(model)
    options = Options(
        dataset,
        tokenizer=tokenizer,
        num_samples=num_samples,
        max_length=max_length,
        seed=seed,
        shuffle=shuffle,
        group_size=group_size,
        device=device,
        progress=progress,
        memory_budget=memory_budget,
        text_column=text_column,
        size=size,
        bits=bits,
        embedding_bits=embedding_bits,
        runtime=runtime,
        method=method,
        ignore=ignore,
        dtype=dtype,
        fold=fold,
    )
    return quantize_model(model, recipe, options, backend=backend)


def quantize_model(
    model: nn.Module, recipe: RecipeLike | None, options: Options, origin: Provenance | None = None, **kernels: Any
) -> Report:
    """`origin` is the dense model's provenance, if it is known already. `kernels` are options of HfQuantConfig."""
    check_backend(kernels.get("backend", "auto"))
    with prepared(model, recipe) as parsed, ExitStack() as undo:
        origin = origin or provenance_of(LazyState.of(model), dense=True)
        if origin.source is not None:
            origin.source.auxiliary()  # A damaged file would otherwise show only when the model is saved.
        if options.dtype is not None:
            _cast(model, options.dtype, undo)
        plan = Planner(model, options, origin.source, origin.unused).plan(parsed)
        tokenizer = find_tokenizer(options.tokenizer, origin.source)
        data = prepare_data(model, plan, options, tokenizer, origin.source)
        if options.progress:
            data.announce()
        outcome = runner.run(model, plan, data, options)
        install(model, outcome, **kernels)
        undo.pop_all()

    report = outcome.report
    data.record(report)
    if origin.report is not None and origin.report.weights_changed:
        report = mark_changed(report)
    if origin.unused:
        report.notes.append(describe(origin.unused))
    credit(report, origin.base)
    model.__dict__["quantization_report"] = report
    recipe_text, folds = outcome.plan.recipe.to_yaml(), origin.folds + outcome.folds
    made = Provenance(origin.source, origin.base, report, recipe_text, tokenizer, folds=folds)
    remember(model, made, tokenizer_was_given=options.tokenizer is not None)
    if options.progress:
        print(report, file=sys.stderr)
    return report


def _cast(model: Any, dtype: torch.dtype, undo: ExitStack) -> None:
    """As `from_pretrained(dtype=...)` does, which leaves buffers and some Parameters in float32."""
    wide = model._get_dtype_plan(dtype)
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point() and not any(f".{part}." in f".{name}." for part in wide):
            undo.callback(setattr, parameter, "data", parameter.data)
            parameter.data = parameter.data.to(dtype)
    for config in {id(m.config): m.config for m in model.modules() if isinstance(m, PreTrainedModel)}.values():
        undo.callback(setattr, config, "dtype", config.dtype)
        config.dtype = dtype


@contextmanager
def planned(model: nn.Module, recipe: RecipeLike | None, options: Options) -> Iterator[Plan]:
    """Raises what shapes can show."""
    with prepared(model, recipe) as parsed:
        yield Planner(model, options).plan(parsed)


@contextmanager
def prepared(model: nn.Module, recipe: RecipeLike | None) -> Iterator[Recipe]:
    """Experts are split within, and those that were not packed are fused again."""
    if not isinstance(model, nn.Module):
        raise HfQuantError(f"quantize takes a loaded model, not a {type(model).__name__}; call from_pretrained first.")
    if is_sentence_model(model):
        raise UnsupportedError(
            f"A {type(model).__name__} cannot be published from memory. Pass its folder or Hub id instead; or call "
            "quantize(model) and model.save(folder), and then `hf-quant push`."
        )
    require_supported_transformers()
    parsed = load_recipe(recipe)
    if getattr(model, "hf_quantizer", None) is not None:
        raise UnsupportedError(
            "The model is already quantized. Start from the dense model that it was made from, or call dequantize()."
        )
    if getattr(model, "peft_config", None):
        raise UnsupportedError("The model has a PEFT adapter. Call merge_and_unload() first.")
    if parsed.quantizers and not hasattr(model, "config"):
        raise UnsupportedError(f"A {type(model).__name__} has no config. Pass a transformers model.")
    with rescaling_stopped(model):
        split_experts(model)
        try:
            yield parsed
        finally:
            fuse_experts(model)
