"""Fitting an adapter's state dict to a model whose folded scales differ from those of the model that it was trained on.

A fold turns a weight W into `r W c`, for diagonal r and c. LoRA's `B A` then has to become `r B A c`, and whatever the
adapter replaces outright is scaled as the model's own tensor was. The model's own tensors are never rescaled.
"""

import math
import re
import warnings
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping

from hf_quant_plugin.checkpoint.fold_record import Folds
from hf_quant_plugin.checkpoint.tensors import FLOATS
from hf_quant_plugin.errors import FallbackWarning, UnsupportedError
from hf_quant_plugin.loading.adapters.fold_factors import (
    WRAPPERS,
    Factors,
    factors_between,
    is_transposed,
    layers_of,
    match_names,
    times,
)
from hf_quant_plugin.loading.adapters.trained_on import TrainedOn, recognise, warn_if_unrecorded
from hf_quant_plugin.loading.dequantize import expand_for_adapter
from hf_quant_plugin.loading.history import folds_of, loaded_from, stored_name
from hf_quant_plugin.loading.model_state import ModelState
from hf_quant_plugin.loading.packed_adapters import remove_from_experts
from hf_quant_plugin.modeling.blocks import ancestors
from hf_quant_plugin.modeling.names import MemoryNames
from hf_quant_plugin.nn.experts import SplitExperts, is_fused_experts
from hf_quant_plugin.nn.packed import PackedModule

#: The types of adapter that can be loaded across folds. Those other than LoRA only scale channels, add embeddings
#: or replace rows of a weight.
_KINDS = ("LORA", "IA3", "PROMPT_TUNING", "P_TUNING", "TRAINABLE_TOKENS")
#: These ways to initialise LoRA take a part out of the base model's weights, and that part depends on the folds.
_STARTS_THAT_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
_PREFIX = re.compile(r"^(_orig_mod\.)?base_model\.(model\.)?")
_LORA = re.compile(r"(.+?)\.(lora_\w+)(?:\..*)?")
_REMEDY = "Quantize the dense model with --no-fold (fold=False), or merge the adapter: hf-quant quantize ADAPTER."


class TensorPlace(NamedTuple):
    """The layer that one of an adapter's tensors belongs to, and the tensor's role in that layer."""

    #: The name of the layer, without PEFT's wrappers.
    layer: str
    #: What the tensor is to that layer, such as `lora_A`, `ia3_l`, or `weight` if the adapter replaces the layer.
    role: str

    @classmethod
    def of(cls, key: str) -> "TensorPlace":
        """The place that a key of PEFT's state dict names, with or without the adapter's name in it."""
        name = _PREFIX.sub("", key)
        if lora := _LORA.fullmatch(name):
            return cls(WRAPPERS.sub("", lora[1]), lora[2])
        layer, _, role = name.rpartition(".")
        return cls(WRAPPERS.sub("", layer), role)


def fit_adapter(
    model: PreTrainedModel, tensors: dict[str, Tensor], config: Mapping[str, Any], adapter_name: str | None
) -> dict[str, Tensor]:
    """The adapter's state dict as it must be loaded into `model`. That is `tensors` itself if nothing is rescaled.

    This also prepares a packed model: it expands the layers whose weights the adapter replaces, and takes the adapter
    off experts that it has no tensors for. `config` is the adapter's, as a dict. `adapter_name` is None for a hot swap,
    which must keep the model's modules.
    """
    _refuse_fused_on_packed_experts(model, tensors)
    own = folds_of(model)
    trained_on = recognise(model, tensors, own)
    if trained_on.adapter is not None:
        # A push of this model must stay private if one of its adapters is.
        ModelState(model).adapter_names += (trained_on.adapter,)
    fitted = rescale_adapter(model, tensors, config, adapters_folds(model, trained_on, own), own)
    _expand_replaced_layers(model, fitted)
    if adapter_name is not None and trained_on.adapter is not None:  # Only a whole adapter shows what it lacks.
        _spare_untrained_experts(model, fitted, adapter_name)
    return fitted


def adapters_folds(model: PreTrainedModel, trained_on: TrainedOn, own: Folds) -> Folds:
    """The folded scales that an adapter was trained with, when it is to run on `model`, whose own are `own`.

    This warns if the model's checkpoint has folded scales but no record of them.
    """
    name = stored_name(model)
    may_lack_its_record = name is not None and not own and getattr(model, "is_quantized", False)
    if may_lack_its_record and not trained_on.names(name) and (source := loaded_from(model)) is not None:
        warn_if_unrecorded(source)
    return trained_on.folds(name, own)


def rescale_adapter(
    model: PreTrainedModel, tensors: dict[str, Tensor], config: Mapping[str, Any], start: Folds, end: Folds
) -> dict[str, Tensor]:
    """An adapter's tensors, rescaled from the folded scales `start` to the scales `end`, which are those of `model`.

    Neither `tensors` nor the model is changed. The model gives the layers' names, and the weights that DoRA needs.
    """
    if start.is_same_as(end):
        return tensors
    factors = factors_between(model, start, end)
    layers = layers_of(model)
    _refuse_unscalable_kind(config)
    places = places_in(model, tensors)
    folded_experts = {name for layer in factors for name in ancestors(layer) if _is_experts(layers.get(name))}
    by_layer: dict[str, dict[str, Tensor]] = {}
    for key, (layer, role) in places.items():
        if experts := _experts_as_a_whole(layer, folded_experts, layers):
            raise UnsupportedError(f"An adapter of the fused experts {experts} cannot follow folded scales. {_REMEDY}")
        if not key.endswith(".bias"):
            by_layer.setdefault(layer, {})[role] = tensors[key]

    rescaled = dict(tensors)
    for key, (layer, role) in places.items():
        if layer not in factors or role == "ia3_l":
            continue
        tensor = tensors[key]
        own = factors[layer]
        if role == "lora_A":
            value = times(tensor.float(), own.columns, dim=1)
        elif role == "lora_B":
            value = times(tensor.float(), own.rows)
        elif role == "lora_magnitude_vector":
            value = _rescale_magnitudes(layer, layers[layer], by_layer[layer], own, config)
        elif role in ("weight", "bias") and tensor.dtype in FLOATS:
            value = own.rescale(role, tensor, is_transposed(layers[layer]))
        elif role == "trainable_tokens_delta" and own.rows is None:
            value = own.rescale_matrix(tensor.float())
        else:
            raise UnsupportedError(f"{key} cannot follow the model's folded scales. {_REMEDY}")
        rescaled[key] = value.to(tensor.dtype).contiguous()
    return rescaled


def places_in(model: PreTrainedModel, keys: Collection[str]) -> dict[str, TensorPlace]:
    """The layer and the role of each of an adapter's keys, under the names that the model has for its layers.

    An adapter may use the names of an older transformers release, or those of another class.
    """
    places = {key: TensorPlace.of(key) for key in keys}
    layers = layers_of(model)
    names = {place.layer: place.layer for place in places.values()}
    if unknown := names.keys() - layers.keys():
        current = MemoryNames(get_model_conversion_mapping(model), (), model.base_model_prefix)
        names.update({name: current.renamed(f"{name}.weight").removesuffix(".weight") for name in unknown})
    matched = match_names(set(names.values()), layers)
    return {key: TensorPlace(matched.get(names[layer], names[layer]), role) for key, (layer, role) in places.items()}


def _refuse_unscalable_kind(config: Mapping[str, Any]) -> None:
    """Raise for a type or an initialisation of adapter that cannot be rescaled to other folded scales."""
    if (kind := config.get("peft_type", "LORA")) not in _KINDS:
        raise UnsupportedError(
            f"An adapter of type {getattr(kind, 'value', kind)} cannot follow the model's folded scales. {_REMEDY}"
        )
    if str(start := config.get("init_lora_weights")).lower().startswith(_STARTS_THAT_CHANGE_THE_BASE):
        raise UnsupportedError(
            f"An adapter with init_lora_weights={start!r} changes its base, so it cannot follow folded scales. "
            "Convert it to plain LoRA with PEFT's path_initial_model_for_weight_conversion, or merge it with PEFT."
        )


def _is_experts(module: nn.Module | None) -> bool:
    return module is not None and (isinstance(module, SplitExperts) or is_fused_experts(module))


def _experts_as_a_whole(layer: str, experts: Collection[str], layers: Collection[str]) -> str | None:
    """The module among `experts` that an adapter of `layer` changes as one fused tensor, or None if there is none.

    An adapter of a known layer within the experts, such as one projection, changes none of them as a whole.
    """
    if layer in layers:
        return layer if layer in experts else None
    return next((name for name in ancestors(layer) if name in experts), None)


def _refuse_fused_on_packed_experts(model: PreTrainedModel, keys: Collection[str]) -> None:
    """Raise if an adapter changes fused experts that the model holds packed, as separate layers.

    PEFT would find no fused Parameter in them, and go on without that part of the adapter.
    """
    if not any(isinstance(module, SplitExperts) for module in model.modules()):
        return
    layers = layers_of(model)
    split = {name for name, module in layers.items() if isinstance(module, SplitExperts)}
    for place in places_in(model, keys).values():
        if experts := _experts_as_a_whole(place.layer, split, layers):
            raise UnsupportedError(
                f"The adapter changes {experts} as a whole, and packed experts are separate layers. "
                "Merge it instead: hf-quant quantize ADAPTER."
            )


def _spare_untrained_experts(model: PreTrainedModel, keys: Collection[str], adapter_name: str) -> None:
    """Remove the adapter from packed experts that it has no tensors for.

    In the dense model a target such as `up_proj` names only the shared expert. In the packed one it also names the
    projection of each routed expert.
    """
    split = {name: module for name, module in model.named_modules() if isinstance(module, SplitExperts)}
    if not split:
        return
    trained = {name for place in places_in(model, keys).values() for name in ancestors(place.layer)}
    for name, experts in split.items():
        if WRAPPERS.sub("", name) not in trained:
            remove_from_experts(experts, adapter_name)


def _expand_replaced_layers(model: PreTrainedModel, tensors: Mapping[str, Tensor]) -> None:
    """Expand the packed layers whose weights the adapter holds. PEFT saves an embedding or head that LoRA targets."""
    keys = [key for key, tensor in tensors.items() if TensorPlace.of(key).role == "weight" and tensor.dtype in FLOATS]
    if not keys:
        return
    layers = layers_of(model)
    names = sorted(place.layer for place in places_in(model, keys).values())
    packed = {name: layer for name in names if isinstance(layer := layers.get(name), PackedModule)}
    if packed:
        message = f"The adapter holds the dense weight of {', '.join(packed)}, which replaces the packed one."
        warnings.warn(message, FallbackWarning, stacklevel=2)
        expand_for_adapter(model, list(packed.values()))


def _rescale_magnitudes(
    name: str, layer: nn.Module | None, own: Mapping[str, Tensor], factors: Factors, config: Mapping[str, Any]
) -> Tensor:
    """DoRA's magnitude vector for one layer, rescaled so that each row of `W + B A` keeps its multiplier.

    That multiplier is the magnitude over the row's norm, and rescaling changes the norm. `own` holds the layer's
    adapter tensors by role.
    """
    weight = getattr(layer, "weight", None)
    if weight is None or weight.is_meta or not {"lora_A", "lora_B"} <= own.keys():
        raise UnsupportedError(f"Rescaling DoRA needs the weight of {name} in memory, and both its matrices. {_REMEDY}")
    a, b = (own[role].float().to(weight.device) for role in ("lora_A", "lora_B"))
    base = weight.detach().float()
    if is_transposed(layer):
        base = base.T
    after = base + _scaling(name, len(a), config) * factors.rescale_matrix(b @ a)
    before = after / factors.rescale_matrix(after.new_ones(after.shape))
    magnitudes = own["lora_magnitude_vector"].float()
    return magnitudes * (after.norm(dim=1) / before.norm(dim=1)).to(magnitudes.device)


def _scaling(name: str, rank: int, config: Mapping[str, Any]) -> float:
    """The number that LoRA multiplies `B A` by in the layer `name`: alpha over the rank, or over its square root."""
    from peft.utils.other import get_pattern_key

    pattern = config.get("alpha_pattern") or {}
    alpha = pattern.get(get_pattern_key(pattern.keys(), name), config["lora_alpha"])
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
