"""The patches that let PEFT work with packed layers.

PEFT learns about a model from its Parameters and from the classes of its layers. It knows a fixed list of quantization
backends, and has no way to register another.
"""

import inspect
import warnings
from typing import TYPE_CHECKING, Any

from hf_quant_plugin.errors import FallbackWarning, UnsupportedError
from hf_quant_plugin.loading.model_state import ModelState, has_packed_layers, is_packed_layer, packed_models_in
from hf_quant_plugin.patches.wrapping import Original, Patch
from hf_quant_plugin.utils import process

if TYPE_CHECKING:
    from peft.tuners.tuners_utils import BaseTuner
    from peft.utils.other import ModulesToSaveWrapper
    from torch import nn
    from transformers import PreTrainedModel


def base_model_of(model: "nn.Module") -> "PreTrainedModel | None":
    """The transformers model inside the wrappers of PEFT and `torch.compile`, or None if the plugin leaves it alone."""
    if process.is_disabled() and not packed_models_in(model):
        return None
    from transformers import PreTrainedModel

    candidates = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    for candidate in candidates:
        state = ModelState(candidate)
        if state.origin is not None or state.history is not None:
            return candidate
    # A model that was loaded before the plugin was imported has only its name.
    return next((candidate for candidate in candidates if candidate.name_or_path), None)


def _has_split_experts(model: "nn.Module") -> bool:
    # Importing the class would import the kernels, which a dense model does not need.
    return any(type(module).__name__ == "SplitExperts" for module in model.modules())


def without_expert_stacking(model: "nn.Module", conversions: list[Any] | None) -> list[Any] | None:
    """The weight conversions for loading an adapter, less those that stack experts if the model's experts are split.

    PEFT and transformers would stack the adapter's tensors for split experts, find no place for them, and drop them.
    """
    from transformers.core_model_loading import WeightConverter

    if not conversions or not _has_split_experts(model):
        return conversions
    from hf_quant_plugin.modeling.expert_names import is_pattern_of_split_experts

    return [
        conversion
        for conversion in conversions
        if not (isinstance(conversion, WeightConverter) and is_pattern_of_split_experts(conversion.source_patterns[0]))
    ]


def _get_model_conversion_mapping(original: Original, model: "nn.Module", *args: Any, **kwargs: Any) -> Any:
    """Return the conversions that PEFT applies to an adapter's tensors, without those that stack split experts.

    PEFT does not pass the model's quantizer here, so `HfQuantizer.update_weight_conversions` is not called.
    """
    return without_expert_stacking(model, original(model, *args, **kwargs))


def refuse_split_experts(original: Original, model: "nn.Module", *args: Any, **kwargs: Any) -> Any:
    """Run `PeftModel.load_adapter`, but raise for packed experts. This is used if CONVERSIONS_PATCH cannot be."""
    if _has_split_experts(model):
        raise UnsupportedError(
            "This release of PEFT has moved get_model_conversion_mapping, and would lose the adapters of packed "
            "experts. Upgrade hf-quant-plugin, or install an earlier PEFT."
        )
    return original(model, *args, **kwargs)


def _get_module_names_tied_with_embedding(original: Original, model: "nn.Module") -> list[str]:
    """Return the names of the layers that are tied to the input embedding, packed ones included.

    PEFT finds ties by comparing Parameters, which packed layers do not have.
    """
    names = original(model)
    packed = packed_models_in(model)
    if not packed or not getattr(packed[0].config, "tie_word_embeddings", True):
        return names
    from hf_quant_plugin.loading.packed_adapters import tied_to_packed_embedding

    return sorted({*names, *tied_to_packed_embedding(packed[0])})


def _inject_adapter(
    original: Original, tuner: "BaseTuner", model: "nn.Module", adapter_name: str, *args: Any, **kwargs: Any
) -> Any:
    """Attach an adapter, unless it trains tokens that would miss a head which quantization has untied.

    PEFT goes by `tie_word_embeddings` alone, and cannot know that a model was tied before it was quantized.
    """
    config = vars(tuner.peft_config[adapter_name])
    if config.get("trainable_token_indices") or config.get("peft_type") == "TRAINABLE_TOKENS":
        base = base_model_of(model)
        if base is not None:
            from hf_quant_plugin.loading.lost_tie import refuse_tokens_that_miss_the_head

            refuse_tokens_that_miss_the_head(base, config)
    return original(tuner, model, adapter_name, *args, **kwargs)


def _dispatch_default(original: Original, target: "nn.Module", *args: Any, **kwargs: Any) -> Any:
    """Return PEFT's LoRA layer around `target`, which may be a packed Conv1D.

    PEFT goes by the class. A packed Conv1D is a Linear by its class, but its weight is `[K, N]`.
    """
    if not (is_packed_layer(target) and target.transposed):
        return original(target, *args, **kwargs)
    from hf_quant_plugin.loading.packed_adapters import as_conv1d

    layer = original(as_conv1d(target), *args, **kwargs)
    layer.base_layer = target
    return layer


def _update_modules_to_save(
    original: Original, wrapper: "ModulesToSaveWrapper", adapter_name: str, *args: Any, **kwargs: Any
) -> Any:
    """Make the copy of a layer that `modules_to_save` trains, and expand it if it is packed.

    PEFT trains a deep copy of the layer, and a packed copy has no Parameter to train.
    """
    result = original(wrapper, adapter_name, *args, **kwargs)
    if has_packed_layers(wrapper.modules_to_save):
        from hf_quant_plugin.loading.dequantize import expand_layers

        expand_layers(wrapper.modules_to_save)
        wrapper.modules_to_save[adapter_name].requires_grad_(adapter_name in wrapper.active_adapters)
    return result


def _merge_and_unload(original: Original, tuner: "BaseTuner", *args: Any, **kwargs: Any) -> Any:
    """Dequantize a packed model and then merge its adapters. PEFT writes to `layer.weight`, which must be dense."""
    for model in packed_models_in(tuner):
        from hf_quant_plugin.loading.dequantize import refuse_offloaded
        from hf_quant_plugin.loading.packed_adapters import untie_for_merging

        refuse_offloaded(model)
        message = "The model was dequantized to merge the adapter, and is dense now. To pack it, quantize it again."
        warnings.warn(message, FallbackWarning, stacklevel=3)
        untie_for_merging(model.dequantize())
    merged = original(tuner, *args, **kwargs)
    if _has_split_experts(merged):
        from hf_quant_plugin.nn.experts import fuse_experts

        fuse_experts(merged)
    if ModelState(merged).history is not None:
        from hf_quant_plugin.modeling.ties import settle_ties

        settle_ties(merged)
    return merged


def _prepare_model_for_kbit_training(original: Original, *args: Any, **kwargs: Any) -> Any:
    """Prepare a model for training as PEFT does, and do the same for a packed one: float32, and checkpointing.

    PEFT widens only Parameters, and turns on gradient checkpointing only for the quantizers that it knows.
    """
    model = original(*args, **kwargs)
    arguments = inspect.signature(original).bind(*args, **kwargs).arguments
    for packed in packed_models_in(model):
        packed.float()
        if arguments.get("use_gradient_checkpointing", True) and packed.supports_gradient_checkpointing:
            # transformers 5.21 has only the second name.
            enable = getattr(packed, "activation_checkpointing_enable", packed.gradient_checkpointing_enable)
            enable(arguments.get("activation_checkpointing_kwargs") or arguments.get("gradient_checkpointing_kwargs"))
    return model


PATCHES = (
    Patch("peft.utils.other:_get_module_names_tied_with_embedding", _get_module_names_tied_with_embedding, "model"),
    Patch("peft.tuners.tuners_utils:BaseTuner.inject_adapter", _inject_adapter, "model adapter_name"),
    Patch("peft.tuners.lora.layer:dispatch_default", _dispatch_default, "target"),
    Patch("peft.utils.other:ModulesToSaveWrapper.update", _update_modules_to_save, "adapter_name"),
    Patch("peft.tuners.tuners_utils:BaseTuner.merge_and_unload", _merge_and_unload),
    Patch("peft:prepare_model_for_kbit_training", _prepare_model_for_kbit_training),
)
CONVERSIONS_PATCH = Patch(
    "peft.utils.transformers_weight_conversion:get_model_conversion_mapping", _get_model_conversion_mapping, "model"
)
