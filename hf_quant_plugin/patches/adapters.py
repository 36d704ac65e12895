"""The patches of PEFT. Like those of transformers, they import the rest of the package when they need it."""

import inspect
import warnings
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from packaging.version import Version

from hf_quant_plugin.errors import FallbackWarning, UnsupportedError
from hf_quant_plugin.patches.wrapping import moved, patch
from hf_quant_plugin.utils import process


def _packed_models(model: Any) -> list[Any]:
    quantized = (module for module in model.modules() if "hf_quantizer" in vars(module))
    return [module for module in quantized if type(module.hf_quantizer).__module__.startswith("hf_quant_plugin.")]


def _has_split_experts(model: Any) -> bool:
    return any(type(module).__name__ == "SplitExperts" for module in model.modules())


def _base_of(model: Any) -> Any:
    """The transformers model under PEFT's wrappers and `torch.compile`'s. None if the plugin is to leave it alone."""
    known = (m for m in model.modules() if not vars(m).keys().isdisjoint({"_hf_quant_origin", "_hf_quant_history"}))
    return None if process.is_disabled() and not _packed_models(model) else next(known, None)


def loading(model: Any, adapter: Any, location: dict[str, Any]) -> AbstractContextManager[None]:
    """A context around the load of an adapter, which is None if it comes as a state dict."""
    if (base := _base_of(model)) is None:
        return nullcontext()
    from hf_quant_plugin.loading.adapters import rescaling

    return rescaling(base, adapter, location)


def record_folds(model: Any, folders: Iterable[Any]) -> None:
    if (base := _base_of(model)) is not None:
        from hf_quant_plugin.loading.history import folds_of

        for folder in folders:
            folds_of(base).save(Path(folder))


def without_stacking(model: Any, conversions: list[Any] | None) -> list[Any] | None:
    """PEFT would stack the adapters of split experts for fused Parameters that are not there, and so lose them."""
    from transformers.core_model_loading import WeightConverter

    if not (conversions and _has_split_experts(model)):
        return conversions
    return [c for c in conversions if not (isinstance(c, WeightConverter) and "experts.*" in c.source_patterns[0])]


def _get_model_conversion_mapping(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    return without_stacking(model, original(model, *args, **kwargs))


def _refuse_split_experts(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    if _has_split_experts(model):
        raise UnsupportedError(
            "This release of PEFT has moved get_model_conversion_mapping, and would lose the adapters of packed "
            "experts. Upgrade hf-quant-plugin, or install an earlier PEFT."
        )
    return original(model, *args, **kwargs)


def _load_adapter(original: Any, *args: Any, **kwargs: Any) -> Any:
    model, adapter, *_ = inspect.signature(original).bind(*args, **kwargs).arguments.values()
    with loading(model, adapter, kwargs):
        return original(*args, **kwargs)


def _save_pretrained(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    result, given = original(model, *args, **kwargs), inspect.signature(original).bind(model, *args, **kwargs).arguments
    if given.get("is_main_process", True):
        names, folder = given.get("selected_adapters") or model.peft_config, Path(given["save_directory"])
        record_folds(model, (folder if name == "default" else folder / name for name in names))
    return result


def _copy_module(original: Any, wrapper: Any, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
    """The copy that `modules_to_save` trains must be dense."""
    result = original(wrapper, adapter_name, *args, **kwargs)
    if any(hasattr(type(module), "stored_tensors") for module in wrapper.modules_to_save.modules()):
        from hf_quant_plugin.loading.dequantize import expand_layers

        expand_layers(wrapper.modules_to_save)
        wrapper.modules_to_save[adapter_name].requires_grad_(adapter_name in wrapper.active_adapters)
    return result


def _merge_and_unload(original: Any, tuner: Any, *args: Any, **kwargs: Any) -> Any:
    for model in _packed_models(tuner):
        message = "The model was dequantized to merge the adapter, and is dense now. To pack it, quantize it again."
        warnings.warn(message, FallbackWarning, stacklevel=3)
        model.dequantize()
    result = original(tuner, *args, **kwargs)
    if _has_split_experts(result):
        from hf_quant_plugin.nn.experts import fuse_experts

        fuse_experts(result)
    return result


def _prepare_for_training(original: Any, *args: Any, **kwargs: Any) -> Any:
    """PEFT widens only Parameters, and turns checkpointing on only for the quantizers that it knows."""
    model, given = original(*args, **kwargs), inspect.signature(original).bind(*args, **kwargs).arguments
    for packed in _packed_models(model):
        packed.float()
        if given.get("use_gradient_checkpointing", True) and packed.supports_gradient_checkpointing:
            enable = getattr(packed, "activation_checkpointing_enable", packed.gradient_checkpointing_enable)
            enable(given.get("activation_checkpointing_kwargs") or given.get("gradient_checkpointing_kwargs"))
    return model


#: What is patched, its wrapper, and the parameters that the wrapper needs it to have, in this order.
_PATCHES: dict[str, tuple[Callable[..., Any], str]] = {
    "peft:PeftModel.load_adapter": (_load_adapter, ""),
    "peft.utils.hotswap:hotswap_adapter": (_load_adapter, ""),
    "peft:PeftModel.save_pretrained": (_save_pretrained, "save_directory"),
    "peft.utils.other:ModulesToSaveWrapper.update": (_copy_module, "adapter_name"),
    "peft.tuners.tuners_utils:BaseTuner.merge_and_unload": (_merge_and_unload, ""),
    **{f"{home}:prepare_model_for_kbit_training": (_prepare_for_training, "") for home in ("peft", "peft.utils")},
}


def patch_peft(peft: Any) -> None:
    for name, (wrapper, needed) in _PATCHES.items():
        if not any(moved({name: needed}, {})):
            patch(name, wrapper)
    name = "peft.utils.transformers_weight_conversion:get_model_conversion_mapping"
    if not any(moved({name: "model"}, {})):
        patch(name, _get_model_conversion_mapping)
    elif Version(getattr(peft, "__version__", "0")) >= Version("0.19"):  # Earlier releases convert no adapters.
        patch("peft:PeftModel.load_adapter", _refuse_split_experts)
