"""The patches of a quantized model's methods: saving, pushing, casting, and what it says of its Parameters."""

import inspect
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from hf_quant_plugin.loading.model_state import (
    ModelState,
    has_packed_layers,
    is_packed_layer,
    is_packed_model,
    packed_models_in,
)
from hf_quant_plugin.patches.peft_folds import write_fold_records
from hf_quant_plugin.patches.wrapping import Original, Patch

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def _has_adapter(model: nn.Module) -> bool:
    """Whether transformers' `load_adapter` or `add_adapter` was called. transformers then saves the adapter alone."""
    return getattr(model, "_hf_peft_config_loaded", False)


def _is_ours_to_save(model: nn.Module) -> bool:
    """Whether this package writes the model's checkpoint, because all or part of the model is packed or smoothed."""
    if _has_adapter(model):
        return False
    history = ModelState(model).history
    if history is not None and (history.recipe is not None or history.folds):
        return True
    return bool(packed_models_in(model)) or has_packed_layers(model)


def _save_pretrained(original: Original, model: "PreTrainedModel", *args: Any, **kwargs: Any) -> Any:
    """Save a packed or smoothed model with our writer, and add the fold record to what transformers saves.

    The hook `HfQuantizer.get_state_dict_and_metadata` covers the tensors, but not the card, the report or writing one
    tensor at a time. A model that is only smoothed has no quantizer at all.
    """
    is_ours = _is_ours_to_save(model)
    needs_fold_record = _has_adapter(model) or ModelState(model).fold_record is not None
    if not is_ours and not needs_fold_record:
        return original(model, *args, **kwargs)
    _, *given = inspect.signature(original).bind(model, *args, **kwargs).arguments.items()
    arguments = dict(given)
    if not is_ours:
        if arguments.get("is_main_process", True):
            write_fold_records(model, [arguments["save_directory"]])
        return original(model, *args, **kwargs)
    arguments = {**arguments.pop("kwargs", {}), **arguments}
    if arguments.get("push_to_hub"):
        from hf_quant_plugin.make.workflows.model_push import save_and_push

        return save_and_push(model, **arguments)
    from hf_quant_plugin.write.saving.save_pretrained import save_model

    save_model(model, **arguments)
    return None


def _push_to_hub(original: Original, model: "PreTrainedModel", *args: Any, **kwargs: Any) -> Any:
    """Push a packed or smoothed model with its measured quality and its card. transformers has no hook for a push."""
    if not _is_ours_to_save(model):
        return original(model, *args, **kwargs)
    from hf_quant_plugin.make.workflows.model_push import push_model

    return push_model(model, *args, **kwargs)


def _half_or_float(original: Original, model: "PreTrainedModel", *args: Any) -> Any:
    """Allow `half()` and `float()` on a packed model, whose packed tensors keep their dtypes in a cast.

    transformers refuses both on every quantized model, without asking its quantizer.
    """
    if is_packed_model(model):
        return getattr(nn.Module, original.__name__)(model, *args)
    return original(model, *args)


def _dtype_or_device(original: Original, model: "PreTrainedModel") -> Any:
    """Return `model.dtype` or `model.device`, also for a model whose weights are all packed.

    transformers reads both from the first Parameter, and such a model, as OLMo-1 can be, has none.
    """
    try:
        return original(model)
    except StopIteration:
        layer = next(filter(is_packed_layer, model.modules()), None)
        if layer is None:
            raise
    if original.__name__ == "device" and not layer.stored_tensors():
        # The model is being loaded, and transformers asks before the packed layers have their tensors.
        return torch.get_default_device()
    # Reading these attributes of a packed layer's weight does not expand it.
    return getattr(layer.weight, original.__name__)


def _num_parameters(
    original: Original,
    model: "PreTrainedModel",
    only_trainable: bool = False,
    exclude_embeddings: bool = False,
    **kwargs: Any,
) -> int:
    """Add the weights that the packed layers stand for to `num_parameters`.

    Packed tensors are buffers. transformers counts only Parameters, and corrects the count for bitsandbytes alone.
    """
    count = original(model, only_trainable, exclude_embeddings, **kwargs)
    if only_trainable or not has_packed_layers(model):
        return count
    from hf_quant_plugin.modeling.ties import count_packed_weights

    return count + count_packed_weights(model, exclude_embeddings)


_MODEL = "transformers.modeling_utils:PreTrainedModel"
PATCHES = (
    Patch(f"{_MODEL}.save_pretrained", _save_pretrained, "self save_directory"),
    Patch(f"{_MODEL}.push_to_hub", _push_to_hub),
    Patch(f"{_MODEL}.num_parameters", _num_parameters, "self only_trainable exclude_embeddings"),
    Patch(f"{_MODEL}.half", _half_or_float),
    Patch(f"{_MODEL}.float", _half_or_float),
    Patch("transformers.modeling_utils:ModuleUtilsMixin.dtype", _dtype_or_device),
    Patch("transformers.modeling_utils:ModuleUtilsMixin.device", _dtype_or_device),
)
