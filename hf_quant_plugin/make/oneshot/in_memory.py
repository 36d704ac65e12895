"""Quantizing a model that is in memory."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, Unpack

import torch
from torch import nn
from transformers import PreTrainedModel

from hf_quant_plugin.checkpoint.provenance import Provenance, credit
from hf_quant_plugin.checkpoint.report import Report
from hf_quant_plugin.checkpoint.unused import describe
from hf_quant_plugin.errors import HfQuantError, UnsupportedError
from hf_quant_plugin.kernels.devices.choice import Choice
from hf_quant_plugin.loading.history import mark_changed, provenance_of, remember
from hf_quant_plugin.loading.state import LazyState
from hf_quant_plugin.make.calibration import runner
from hf_quant_plugin.make.calibration.inputs import Data, prepare_data
from hf_quant_plugin.make.data.rows import find_tokenizer
from hf_quant_plugin.make.oneshot.cost_model import CostModel
from hf_quant_plugin.make.oneshot.duration import expected_duration
from hf_quant_plugin.make.oneshot.estimate import choose_device
from hf_quant_plugin.make.oneshot.installing import install
from hf_quant_plugin.make.oneshot.planning import Planner
from hf_quant_plugin.make.options import Options, QuantizeOptions
from hf_quant_plugin.make.options.declaration import refuse_unknown, shows_options
from hf_quant_plugin.make.recipes.choices import options_for
from hf_quant_plugin.make.recipes.load_recipe import RecipeLike, load_recipe
from hf_quant_plugin.make.recipes.plan import Plan
from hf_quant_plugin.make.recipes.recipe import Recipe
from hf_quant_plugin.modeling.self_rescaling import rescaling_stopped
from hf_quant_plugin.nn.experts import fuse_experts, split_experts
from hf_quant_plugin.nn.linear import check_backend
from hf_quant_plugin.utils.memory import host_by_default
from hf_quant_plugin.utils.process import require_supported_transformers
from hf_quant_plugin.utils.progress import whole_run


@shows_options(QuantizeOptions)
def quantize(
    model: nn.Module, recipe: RecipeLike | None = None, *, backend: str = "auto", **options: Unpack[QuantizeOptions]
) -> Report:
    """Quantize a transformers model in place, and return the report of the run. An error leaves the model unchanged.

    Args:
        model: A transformers model, or a sentence-transformers model, whose transformer is quantized.
        recipe: A preset (`"W4A16"`, the default, `"W8A8"`, `"NVFP4"`, ...), or a path, text or dict with an
            llm-compressor recipe, a compressed-tensors config or a Neural Compressor `qconfig.json`.
        backend: The kernels that the quantized model runs on: "auto", "int8" or "reference".
    """
    refuse_unknown(options, inspect.signature(quantize).parameters)
    if _is_sentence_model(model):
        model = _transformer_of(model)
    return quantize_model(model, recipe, Options(**options), backend=backend)


@host_by_default()
def quantize_model(
    model: nn.Module, recipe: RecipeLike | None, options: Options, origin: Provenance | None = None, **kernels: Any
) -> Report:
    """Quantize a model in place with checked options, and return the report. This is the work behind `quantize`.

    `origin` is the dense model's provenance, if it is known already. `kernels` are the arguments of HfQuantConfig that
    choose how the packed model runs.
    """
    check_backend(kernels.get("backend", "auto"))
    with _prepared(model, recipe) as parsed, ExitStack() as undo:
        origin = origin or provenance_of(LazyState.of(model), dense=True)
        if origin.source is not None:
            origin.source.auxiliary()  # A damaged file would otherwise show only when the model is saved.
        if options.dtype is not None:
            _cast(model, options.dtype, undo)
        options = options_for(parsed, options)
        plan = Planner(model, options, origin.source, origin.unused).plan(parsed)
        tokenizer = find_tokenizer(options.tokenizer, origin.source)
        data = prepare_data(model, plan, options, tokenizer, origin.source, parsed.preset is not None)
        costs = CostModel(model, plan, data, options)
        choice = choose_device(costs, options, in_memory=model)
        with _announced(costs, choice, data) if options.progress else nullcontext():
            outcome = runner.run(model, plan, data, options.replace(device=choice.device))
        install(model, outcome, **kernels)
        undo.pop_all()

    report = outcome.report
    if origin.report is not None and origin.report.weights_changed:
        report = mark_changed(report)
    if origin.unused:
        report.notes.append(describe(origin.unused))
    credit(report, origin.base)
    model.__dict__["quantization_report"] = report
    recipe_text = outcome.plan.recipe.to_yaml()
    provenance = Provenance(
        origin.source, origin.base, report, recipe_text, tokenizer, folds=origin.folds + outcome.folds
    )
    remember(model, provenance, tokenizer_was_given=options.tokenizer is not None)
    if options.progress:
        print(report, file=sys.stderr)
    return report


def _announced(costs: CostModel, choice: Choice, data: Data) -> AbstractContextManager[None]:
    """Say what a run reads and how long it will take, and return the context of its progress bar."""
    duration = expected_duration(costs, choice)
    data.announce(duration)
    return whole_run(duration.steps, shown=True)


def _cast(model: PreTrainedModel, dtype: torch.dtype, undo: ExitStack) -> None:
    """Cast a model to a dtype as `from_pretrained(dtype=...)` does, which leaves buffers and some Parameters in
    float32.

    The steps that reverse the cast are added to `undo`.
    """
    kept_in_float32 = model._get_dtype_plan(dtype)
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point() and not any(f".{part}." in f".{name}." for part in kept_in_float32):
            undo.callback(setattr, parameter, "data", parameter.data)
            parameter.data = parameter.data.to(dtype)
    configs = {id(module.config): module.config for module in model.modules() if isinstance(module, PreTrainedModel)}
    for config in configs.values():
        undo.callback(setattr, config, "dtype", config.dtype)
        config.dtype = dtype


@contextmanager
def planned(model: nn.Module, recipe: RecipeLike | None, options: Options) -> Iterator[Plan]:
    """A context that gives the recipe's plan for the model, whose experts are split meanwhile.

    Entering it raises the errors that need neither weights nor data.
    """
    with _prepared(model, recipe) as parsed:
        yield Planner(model, options_for(parsed, options)).plan(parsed)


@contextmanager
def _prepared(model: nn.Module, recipe: RecipeLike | None) -> Iterator[Recipe]:
    """A context that refuses a model which cannot be quantized, splits its experts, and gives the parsed recipe.

    At the end, the experts that were not packed are fused again.
    """
    if not isinstance(model, nn.Module):
        raise HfQuantError(f"quantize takes a loaded model, not a {type(model).__name__}; call from_pretrained first.")
    if _is_sentence_model(model):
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


def _is_sentence_model(model: object) -> bool:
    """Whether the object is a SentenceTransformer, a CrossEncoder, a SparseEncoder or one of their modules."""
    return any(kind.__module__.startswith("sentence_transformers.") for kind in type(model).__mro__)


def _transformer_of(model: nn.Module) -> PreTrainedModel:
    """The transformers model within a model of sentence-transformers.

    Only that part is quantized. sentence-transformers loads its other modules itself, and cannot read them packed.
    """
    found: dict[str, PreTrainedModel] = {}
    for name, module in model.named_modules():
        if isinstance(module, PreTrainedModel) and not any(name.startswith(f"{outer}.") for outer in found):
            found[name] = module
    if not found:
        raise UnsupportedError(f"This {type(model).__name__} holds no transformers model, so nothing can be quantized.")
    if len(found) > 1:
        raise UnsupportedError(
            f"This {type(model).__name__} holds {len(found)} transformers models. Quantize each on its own data, as in "
            f"quantize(model.get_submodule({next(iter(found))!r}), ...), and then save the whole."
        )
    return next(iter(found.values()))
