"""Quantizing a model that is in memory."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hf_quant_plugin.calibration.passes.outcome import Outcome
from hf_quant_plugin.calibration.runner import prepare_data, run
from hf_quant_plugin.checkpoint.provenance import remember_base
from hf_quant_plugin.checkpoint.report import RECIPE_FILE, Report
from hf_quant_plugin.data.rows import find_tokenizer
from hf_quant_plugin.errors import HfQuantError, UnsupportedError
from hf_quant_plugin.loading.marking import adopt
from hf_quant_plugin.nn.experts import fuse_experts, split_experts
from hf_quant_plugin.nn.kv_cache import quantize_kv_cache
from hf_quant_plugin.nn.linear import PackedLinear, check_backend
from hf_quant_plugin.recipes.plan import Plan
from hf_quant_plugin.recipes.reader import RecipeLike, load_recipe
from hf_quant_plugin.recipes.resolve import resolve
from hf_quant_plugin.utils.options import Options, size_in_bytes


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
) -> Report:
    """Quantize a transformers model in place. If this raises, the model is unchanged.

    Args:
        recipe: A preset (`"W4A16"`, the default, `"W8A8"`, `"NVFP4"`, ...), or a path, text or dict with an
            llm-compressor recipe, a compressed-tensors config or a Neural Compressor `qconfig.json`.
        dataset: A Hub id, a file, a `datasets.Dataset`, or a list of strings, chats, token ids or dicts of tensors.
            Left out, the model writes its own calibration text.
        tokenizer: A tokenizer, a processor or a name. Left out, the one stored with the model is used.
        num_samples: How many rows to take: by default 128 of a data set, or 32 self-written ones.
        max_length: Rows are cut to this many tokens, 512 by default.
        group_size: Replaces the recipe's; -1 is one scale per output channel.
        device: Where each block is calibrated. The model stays where it is.
        progress: Whether to show progress and the report on standard error.
    """
    if not isinstance(model, nn.Module):
        raise HfQuantError(f"quantize takes a loaded model, not a {type(model).__name__}; call from_pretrained first.")
    check_backend(backend)
    options = Options(
        dataset,
        tokenizer,
        num_samples,
        max_length,
        seed,
        shuffle,
        group_size,
        device,
        progress,
        None if memory_budget is None else size_in_bytes(memory_budget, "memory_budget"),
    )
    with _planned(model, recipe, group_size) as plan:
        data = prepare_data(model, plan, options, find_tokenizer(model, options))
        outcome = run(model, plan, data, options)
        _install(model, outcome, backend)
    report = outcome.report
    extras = _Extras(plan.recipe.to_yaml(), report, data.tokenizer, getattr(model, "name_or_path", None))
    model.__dict__.update(quantization_report=report, quantization_extras=extras)
    if plan.layers or plan.kv_cache_scheme:
        adopt(model, plan.groups, plan.kv_cache_scheme, extras, backend, ignore=plan.ignore)
    if progress:
        print(report, file=sys.stderr)
    return report


def check_recipe(model: nn.Module, recipe: RecipeLike | None, group_size: int | None = None) -> None:
    """Raise what `quantize` would about the recipe. The model may be on the meta device."""
    with _planned(model, recipe, Options(group_size=group_size).group_size):
        pass


@contextmanager
def _planned(model: nn.Module, recipe: RecipeLike | None, group_size: int | None) -> Iterator[Plan]:
    """Experts are split within, and those that were not packed are fused again."""
    parsed = load_recipe(recipe)
    if getattr(model, "hf_quantizer", None) is not None:
        raise UnsupportedError("The model is already quantized. Start from the dense model that it was made from.")
    if getattr(model, "peft_config", None):
        raise UnsupportedError("The model has a PEFT adapter. Call merge_and_unload() first.")
    split_experts(model)
    try:
        yield resolve(parsed, model, group_size)
    finally:
        fuse_experts(model)


@torch.no_grad()
def _install(model: nn.Module, outcome: Outcome, backend: str) -> None:
    plan = outcome.plan
    kept = {
        p: name
        for name, p in model.named_parameters(remove_duplicate=False)
        if name.removesuffix(".weight") not in plan.layers
    }
    for parameter, name in kept.items():
        if outcome.is_edited(name):
            parameter.copy_(outcome.edited(name, parameter))
    for layer in plan.weights:
        dense_layers = [model.get_submodule(name) for name in layer.names]
        device = dense_layers[0].get_parameter("weight").device
        tensors = {key: tensor.to(device) for key, tensor in outcome.tensors(layer.name).items()}
        packed = {dense: PackedLinear.replacing(dense, layer.scheme, tensors, backend) for dense in dense_layers}
        for name, dense in zip(layer.names, dense_layers, strict=True):
            model.set_submodule(name, packed[dense])
    for name, tensors in outcome.cache_tensors().items():
        attention = model.get_submodule(name)
        device = next(t.device for t in (*attention.buffers(), *attention.parameters()))
        assert plan.kv_cache_scheme is not None
        quantize_kv_cache(attention, plan.kv_cache_scheme, {key: tensor.to(device) for key, tensor in tensors.items()})


@dataclass
class _Extras:
    """What `save_pretrained` adds to the folder."""

    recipe: str
    report: Report
    tokenizer: Any
    base: str | None

    def __call__(self, folder: Path) -> None:
        (folder / RECIPE_FILE).write_text(self.recipe, encoding="utf-8")
        remember_base(self.report, self.base)
        self.report.save(folder)
        if hasattr(self.tokenizer, "save_pretrained"):
            self.tokenizer.save_pretrained(folder)
