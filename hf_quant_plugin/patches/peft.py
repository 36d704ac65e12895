"""The patches of PEFT. Like those of transformers, they import the rest of the package when they need it."""

import inspect
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from packaging.version import Version

from hf_quant_plugin.errors import CheckpointError, FallbackWarning, UnsupportedError
from hf_quant_plugin.patches.wrapping import moved, patch, patch_everywhere
from hf_quant_plugin.utils import process

if TYPE_CHECKING:
    from torch import Tensor, nn
    from transformers import PreTrainedModel


def _packed_models(model: "nn.Module") -> list[Any]:
    quantized = (module for module in model.modules() if "hf_quantizer" in vars(module))
    return [module for module in quantized if type(module.hf_quantizer).__module__.startswith("hf_quant_plugin.")]


def _has_split_experts(model: "nn.Module") -> bool:
    return any(type(module).__name__ == "SplitExperts" for module in model.modules())


def _base_of(model: "nn.Module") -> "PreTrainedModel | None":
    """The transformers model under PEFT's wrappers and `torch.compile`'s. None if the plugin is to leave it alone."""
    if process.is_disabled() and not _packed_models(model):
        return None
    from transformers import PreTrainedModel

    models = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    known = (found for found in models if not vars(found).keys().isdisjoint({"_hf_quant_origin", "_hf_quant_history"}))
    # A model that was loaded before the plugin was imported has only its name.
    return next(known, None) or next((found for found in models if found.name_or_path), None)


# Folded scales: tensors are marked where they leave a folder or a model, and rescaled where they enter a model.


def _mark_with_folder(tensors: Mapping[str, "Tensor"], adapter: Any, location: Mapping[str, Any]) -> None:
    """Mark the tensors with what their folder says. `location` has arguments of `from_pretrained` for `adapter`."""
    from hf_quant_plugin.checkpoint.source import CheckpointSource
    from hf_quant_plugin.loading.adapters.trained_on import TrainedOn, mark

    # Tensors without a mark are reported when they are loaded into a folded model.
    with suppress(OSError, CheckpointError):
        mark(tensors, TrainedOn.read(CheckpointSource.of(adapter, **location)))


def _load_peft_weights(original: Any, *args: Any, **kwargs: Any) -> Any:
    tensors = original(*args, **kwargs)
    _mark_with_folder(tensors, inspect.signature(original).bind(*args, **kwargs).arguments["model_id"], kwargs)
    return tensors


def _get_state_dict(original: Any, model: "nn.Module", *args: Any, **kwargs: Any) -> Any:
    tensors = original(model, *args, **kwargs)
    if (base := _base_of(model)) is not None:
        from hf_quant_plugin.loading.adapters.trained_on import hand_out
        from hf_quant_plugin.loading.history import folds_of

        with suppress(CheckpointError):  # A damaged record must not keep a trained adapter from being saved.
            hand_out(base, tensors, folds_of(base))
    return tensors


def _fitted(
    model: "nn.Module", tensors: dict[str, "Tensor"], config: Any, adapter_name: str | None
) -> dict[str, "Tensor"]:
    """The state dict that PEFT or transformers is to load in place of `tensors`. `config` is a PeftConfig."""
    if (base := _base_of(model)) is None:
        return tensors
    from hf_quant_plugin.loading.rescale_adapter import fit_adapter

    return fit_adapter(base, tensors, vars(config), adapter_name)


def _set_state_dict(
    original: Any, model: Any, peft_model_state_dict: Any, adapter_name: str = "default", *args: Any, **kwargs: Any
) -> Any:
    tensors = _fitted(model, peft_model_state_dict, model.peft_config[adapter_name], adapter_name)
    return original(model, tensors, adapter_name, *args, **kwargs)


def _hotswap(original: Any, model: Any, state_dict: Any, adapter_name: str, config: Any, *args: Any, **kw: Any) -> Any:
    return original(model, _fitted(model, state_dict, config, None), adapter_name, config, *args, **kw)


def before_transformers_loads(
    model: Any, state_dict: Any, files: Sequence[str] | None, load_config: Any, expected_keys: Iterable[str]
) -> tuple[Any, Any]:
    """The state dict and the `LoadStateDictConfig` with which transformers' `load_adapter` is to go on."""
    load_config = replace(load_config, weight_mapping=_without_stacking(model, load_config.weight_mapping))
    if _base_of(model) is None:
        return state_dict, load_config
    tensors = state_dict
    if tensors is None:
        from hf_quant_plugin.checkpoint.tensors import open_files

        tensors = {name: stored.read() for name, stored in open_files(files or ()).items()}
        _mark_with_folder(tensors, load_config.pretrained_model_name_or_path, load_config.download_kwargs or {})
    # transformers does not pass the adapter's name on, but each of the keys that it expects has that name in it.
    keys = [key.split(".") for key in expected_keys]
    *_, name = (name for name in model.peft_config if all(name in key for key in keys))
    fitted = _fitted(model, tensors, model.peft_config[name], name)
    return (state_dict if fitted is tensors else fitted), load_config


def record_folds(model: "nn.Module", folders: Iterable[Any]) -> None:
    """Write the model's fold record into each folder."""
    if (base := _base_of(model)) is not None:
        from hf_quant_plugin.loading.history import folds_of

        for folder in folders:
            folds_of(base).save(Path(folder))


def _save_pretrained(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    result, given = original(model, *args, **kwargs), inspect.signature(original).bind(model, *args, **kwargs).arguments
    if given.get("is_main_process", True):
        names, folder = given.get("selected_adapters") or model.peft_config, Path(given["save_directory"])
        record_folds(model, (folder if name == "default" else folder / name for name in names))
    return result


# Packed layers


def _without_stacking(model: "nn.Module", conversions: list[Any] | None) -> list[Any] | None:
    """The conversions less those that stack experts. PEFT would stack the adapters of split experts, and lose them."""
    from transformers.core_model_loading import WeightConverter

    if not (conversions and _has_split_experts(model)):
        return conversions
    return [c for c in conversions if not (isinstance(c, WeightConverter) and "experts.*" in c.source_patterns[0])]


def _get_model_conversion_mapping(original: Any, model: "nn.Module", *args: Any, **kwargs: Any) -> Any:
    return _without_stacking(model, original(model, *args, **kwargs))


def _refuse_split_experts(original: Any, model: "nn.Module", *args: Any, **kwargs: Any) -> Any:
    if _has_split_experts(model):
        raise UnsupportedError(
            "This release of PEFT has moved get_model_conversion_mapping, and would lose the adapters of packed "
            "experts. Upgrade hf-quant-plugin, or install an earlier PEFT."
        )
    return original(model, *args, **kwargs)


def _tied_with_embedding(original: Any, model: "nn.Module") -> list[str]:
    """The layers that are tied to the input embedding. PEFT finds ties by Parameters, which packed tables lack."""
    names = original(model)
    for packed in _packed_models(model)[:1]:
        from hf_quant_plugin.loading.packed_adapters import tied_to_packed_embedding

        if getattr(packed.config, "tie_word_embeddings", True):
            names = sorted({*names, *tied_to_packed_embedding(packed)})
    return names


def _new_lora_layer(original: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
    """PEFT's LoRA layer around `target`. A packed Conv1D is a Linear by its class, but its weight is `[K, N]`."""
    if not (hasattr(type(target), "stored_tensors") and target.transposed):
        return original(target, *args, **kwargs)
    from hf_quant_plugin.loading.packed_adapters import as_conv1d

    layer = original(as_conv1d(target), *args, **kwargs)
    layer.base_layer = target
    return layer


def _copy_module(original: Any, wrapper: Any, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
    """Make the copy that `modules_to_save` trains dense."""
    result = original(wrapper, adapter_name, *args, **kwargs)
    if any(hasattr(type(module), "stored_tensors") for module in wrapper.modules_to_save.modules()):
        from hf_quant_plugin.loading.dequantize import expand_layers

        expand_layers(wrapper.modules_to_save)
        wrapper.modules_to_save[adapter_name].requires_grad_(adapter_name in wrapper.active_adapters)
    return result


def _merge_and_unload(original: Any, tuner: Any, *args: Any, **kwargs: Any) -> Any:
    for model in _packed_models(tuner):
        from hf_quant_plugin.loading.packed_adapters import untie_for_merging

        message = "The model was dequantized to merge the adapter, and is dense now. To pack it, quantize it again."
        warnings.warn(message, FallbackWarning, stacklevel=3)
        untie_for_merging(model.dequantize())
    result = original(tuner, *args, **kwargs)
    if _has_split_experts(result):
        from hf_quant_plugin.nn.experts import fuse_experts

        fuse_experts(result)
    if "_declared_ties" in vars(result):
        from hf_quant_plugin.modeling.ties import settle_ties

        settle_ties(result)
    return result


def _prepare_for_training(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Prepare packed layers too. PEFT widens only Parameters, and checkpoints only for the quantizers that it knows."""
    model, given = original(*args, **kwargs), inspect.signature(original).bind(*args, **kwargs).arguments
    for packed in _packed_models(model):
        packed.float()
        if given.get("use_gradient_checkpointing", True) and packed.supports_gradient_checkpointing:
            enable = getattr(packed, "activation_checkpointing_enable", packed.gradient_checkpointing_enable)
            enable(given.get("activation_checkpointing_kwargs") or given.get("gradient_checkpointing_kwargs"))
    return model


#: What is patched, its wrapper, and the parameters that the wrapper needs it to have, in this order.
_PATCHES: dict[str, tuple[Callable[..., Any], str]] = {
    "peft:load_peft_weights": (_load_peft_weights, "model_id"),
    "peft:get_peft_model_state_dict": (_get_state_dict, "model"),
    "peft:set_peft_model_state_dict": (_set_state_dict, "model peft_model_state_dict adapter_name"),
    "peft.utils.hotswap:hotswap_adapter_from_state_dict": (_hotswap, "model state_dict adapter_name config"),
    "peft:PeftModel.save_pretrained": (_save_pretrained, "save_directory"),
    "peft.utils.other:_get_module_names_tied_with_embedding": (_tied_with_embedding, "model"),
    "peft.tuners.lora.layer:dispatch_default": (_new_lora_layer, "target"),
    "peft.utils.other:ModulesToSaveWrapper.update": (_copy_module, "adapter_name"),
    "peft.tuners.tuners_utils:BaseTuner.merge_and_unload": (_merge_and_unload, ""),
    "peft:prepare_model_for_kbit_training": (_prepare_for_training, ""),
}


def patch_peft(peft: Any) -> None:
    """Apply the patches whose targets are as we know them, and warn of the others. Calling it again does nothing."""
    if getattr(peft, "_hf_quant_patched", False):
        return
    peft._hf_quant_patched = True
    version, gone = getattr(peft, "__version__", "0"), []
    for name, (wrapper, needed) in _PATCHES.items():
        if any(moved({name: needed}, {})) or not patch_everywhere(name, wrapper):
            gone.append(name.partition(":")[2])
    name = "peft.utils.transformers_weight_conversion:get_model_conversion_mapping"
    if not any(moved({name: "model"}, {})):
        patch(name, _get_model_conversion_mapping)
    elif Version(version) >= Version("0.19"):  # Earlier releases convert no adapters.
        patch("peft:PeftModel.load_adapter", _refuse_split_experts)
        gone.append(name.partition(":")[2])
    if gone and not process.is_disabled():
        message = (
            f"hf-quant-plugin cannot patch {', '.join(gone)} in PEFT {version}, so adapters may be wrong on packed "
            "models and on models with folded scales. Upgrade both packages, or install an earlier PEFT."
        )
        warnings.warn(message, FallbackWarning, stacklevel=2)
