"""Loading an adapter into a model whose folded scales differ from those of the model that it was trained on.

A fold turns a weight W into `r W c`, for diagonal r and c. LoRA's `B A` then has to become `r B A c`, and whatever the
adapter replaces outright is scaled as the model's own tensor was.
"""

import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.utils import ADAPTER_CONFIG_NAME

from hf_quant_plugin.checkpoint.folds import FOLDS_FILE, Folds
from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.errors import CheckpointError, FallbackWarning, HfQuantError, UnsupportedError
from hf_quant_plugin.loading.history import folds_of, loaded_from
from hf_quant_plugin.modeling.blocks import matrix
from hf_quant_plugin.nn.experts import SplitExperts
from hf_quant_plugin.nn.linear import is_conv1d
from hf_quant_plugin.utils.files import read_json

#: All but LoRA scale channels or add embeddings, which folds leave as they are.
_KINDS = ("LORA", "IA3", "PROMPT_TUNING", "P_TUNING", "TRAINABLE_TOKENS")
_WRAPPERS = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.|$)")
_LORA = re.compile(r"(.+)\.lora_(\w+)\.([^.]+)(?:\.\w+)?")
_REMEDY = "Quantize the dense model with --no-fold (fold=False), or merge the adapter: hf-quant quantize ADAPTER."


@dataclass
class _Factors:
    """For one layer's outputs and inputs."""

    rows: Tensor | None = None
    columns: Tensor | None = None
    offset: float = 0.0


@contextmanager
def rescaling(model: Any, adapter: Any, location: dict[str, Any]) -> Iterator[None]:
    """What is loaded into `model` within is rescaled. `location` has arguments of `from_pretrained` for `adapter`."""
    own, (theirs, settings) = folds_of(model), _read(model, adapter, location)
    _refuse_fused_experts(model, settings.get("target_parameters") or ())
    if not _must_rescale(model, own, theirs, settings):
        yield
        return
    factors = _factors(model, Folds(tuple(scale.undone() for scale in theirs.scales)) + own)
    if adapter is None:
        message = "The adapter has no files, so it is taken to be of the dense model, and is rescaled."
        warnings.warn(message, FallbackWarning, stacklevel=2)
    before = _sums(model, factors)
    yield
    loaded = [name for name, total in _sums(model, factors).items() if before.get(name) != total]
    with torch.no_grad():
        # DoRA's magnitudes depend on the rescaled A and B.
        for name in sorted(loaded, key=lambda name: "lora_magnitude" in name):
            _rescale(model, name, factors[_layer_of(name)])


def _read(model: Any, adapter: Any, location: dict[str, Any]) -> tuple[Folds, dict[str, Any]]:
    """The folds of the model that the adapter was trained on, and its config."""
    if adapter is None:
        return Folds(), [*model.peft_config.values()][-1].to_dict()
    with suppress(OSError):  # PEFT reports what cannot be reached.
        source = CheckpointSource.of(adapter, **location)
        config = source.file(ADAPTER_CONFIG_NAME)
        return source.folds(), read_json(config) if config else {}
    return Folds(), {}


def _refuse_fused_experts(model: Any, targets: Iterable[str]) -> None:
    """PEFT would find no such Parameter in packed experts, and go on without that part of the adapter."""
    experts = ((name, module) for name, module in model.named_modules() if isinstance(module, SplitExperts))
    fused = [f".{name}.{leaf}" for name, module in experts for leaf in module.layout]
    if lost := next((target for target in targets if any(name.endswith(f".{target}") for name in fused)), None):
        raise UnsupportedError(
            f"The adapter changes the fused Parameter {lost}, and packed experts are separate layers. "
            "Merge it instead: hf-quant quantize ADAPTER."
        )


def _must_rescale(model: Any, own: Folds, theirs: Folds, settings: dict[str, Any]) -> bool:
    source = None if "_hf_quant_history" in vars(model) else loaded_from(model)
    named = str(settings.get("base_model_name_or_path"))
    is_named = source is not None and source.name in (named, str(Path(named).resolve()))
    if not (own or theirs or is_named) and source is not None and source.declared:
        _warn_if_unrecorded(source)
    if not (own or theirs) or own.to_bytes() == theirs.to_bytes():
        return False
    if is_named and not theirs:
        message = (
            f"The adapter names {named} as its base, so it is not rescaled. If it was trained on the dense model, "
            "name that as base_model_name_or_path in its adapter_config.json."
        )
        warnings.warn(message, FallbackWarning, stacklevel=2)
        return False
    if own.rotated or theirs.rotated:
        raise UnsupportedError(
            "The adapter was trained on another model than this one, and the weights of one of them are rotated. "
            "Quantize without the rotation, or merge the adapter first: hf-quant quantize ADAPTER."
        )
    if (kind := settings.get("peft_type", "LORA")) not in _KINDS:
        raise UnsupportedError(f"An adapter of type {kind} cannot follow the model's folded scales. {_REMEDY}")
    return True


def _warn_if_unrecorded(source: CheckpointSource) -> None:
    with suppress(OSError, HfQuantError):
        if (report := source.report()) is not None and report.folds:
            message = (
                f"{source.name} has scales folded into its weights, but no {FOLDS_FILE}. An adapter that was trained "
                "on the dense model gives wrong results on it; quantize that model again."
            )
            warnings.warn(message, FallbackWarning, stacklevel=2)


def _factors(model: Any, folds: Folds) -> dict[str, _Factors]:
    found: dict[str, _Factors] = {}
    for scale in folds.scales:
        for name in scale.smooth_layers:
            own = found.setdefault(name, _Factors())
            own.rows, own.offset = _times(1 / scale.rows, own.rows), scale.offset or 0.0
        for name in scale.balance_layers:
            own = found.setdefault(name, _Factors())
            own.columns = _times(scale.columns, own.columns)
    return _renamed(found, {_WRAPPERS.sub("", name) for name, _ in model.named_modules()})


def _renamed(factors: dict[str, _Factors], modules: set[str]) -> dict[str, _Factors]:
    """A checkpoint may be loaded under another class, whose modules are nested more or less deeply."""
    if not modules.isdisjoint(factors):
        return factors
    by_tail: dict[str, list[str]] = {}
    for name in modules:
        by_tail.setdefault(_from_block(name), []).append(name)
    renamed: dict[str, _Factors] = {}
    for name, own in factors.items():
        for other in by_tail.get(_from_block(name), ()):
            short, long = sorted((set(name.split(".")), set(other.split("."))), key=len)
            if short <= long and renamed.setdefault(other, own) is not own:
                renamed.clear()
                break
    if not renamed:
        raise UnsupportedError(
            "The folded scales fit no layer of this model. Load it with the class that was quantized."
        )
    return renamed


def _from_block(name: str) -> str:
    return found[0] if (found := re.search(r"\w+\.\d+\..*", name)) else name


def _layer_of(parameter: str) -> str:
    lora = _LORA.fullmatch(parameter)
    return _WRAPPERS.sub("", lora[1] if lora else parameter.rpartition(".")[0])


def _sums(model: Any, factors: dict[str, _Factors]) -> dict[str, float]:
    """They tell which Parameters a load has written, whatever the adapter's files call them."""
    for name, module in model.named_modules():
        if type(module).__name__ == "ParamWrapper":
            path = f"{_WRAPPERS.sub('', name)}."
            if any(f"{layer}.".startswith(path) for layer in factors):
                raise UnsupportedError(f"The adapter of {name} (target_parameters) cannot be rescaled. {_REMEDY}")
    held = ((name, p) for name, p in model.named_parameters() if _layer_of(name) in factors and not p.is_meta)
    return {name: p.detach().sum(dtype=torch.float64).item() for name, p in held}


def _times(tensor: Tensor, factor: Tensor | None, dim: int = 0) -> Tensor:
    if factor is None:
        return tensor
    if tensor.shape[dim] != len(factor):
        raise CheckpointError(f"{FOLDS_FILE} does not fit the model's layers. Use the model that it came with.")
    return tensor * factor.to(tensor.device).view(-1, *[1] * (tensor.dim() - 1 - dim))


def _rescale(model: Any, name: str, factors: _Factors) -> None:
    parameter, rows, columns = model.get_parameter(name), factors.rows, factors.columns
    value = parameter.float()
    if lora := _LORA.fullmatch(name):
        layer, role, adapter = model.get_submodule(lora[1]), lora[2], lora[3]
        if role == "A":
            value = _times(value, columns, 1)
        elif role == "B":
            value = _times(value, rows)
        elif role == "magnitude_vector":
            folded = matrix(layer.get_base_layer()).float()
            folded = folded + layer.scaling[adapter] * (layer.lora_B[adapter].weight @ layer.lora_A[adapter].weight)
            plain = folded / _times(_times(torch.ones_like(folded), rows), columns, 1)
            value = value * folded.norm(dim=1) / plain.norm(dim=1)
        else:
            raise UnsupportedError(f"{name} cannot follow the model's folded scales. {_REMEDY}")
    elif name.endswith(".bias"):
        value = _times(value, rows)
    elif value.dim() == 1:
        value = _times(value + factors.offset, rows) - factors.offset
    else:
        transposed = is_conv1d(model.get_submodule(name.rpartition(".")[0]))
        value = _times(_times(value, rows, int(transposed)), columns, int(not transposed))
    parameter.copy_(value)
