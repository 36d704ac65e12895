"""Applying the patches of transformers: all of them, or none if a private name that they need has changed.

This module is imported the moment `transformers.modeling_utils` is, perhaps from the middle of one of our own modules.
So it and the modules of its patches import the rest of the package inside the wrappers.
"""

from contextlib import suppress
from importlib import import_module
from types import ModuleType
from typing import Any

from hf_quant_plugin.checkpoint.limits import check_config
from hf_quant_plugin.patches import from_pretrained, generation, gguf, model_methods
from hf_quant_plugin.patches.wrapping import Original, has_moved, patch, short_name
from hf_quant_plugin.utils import process

_MODEL = "transformers.modeling_utils:PreTrainedModel"
_LOADING = "transformers.core_model_loading"
_PATCHES = (*from_pretrained.PATCHES, *model_methods.PATCHES)
#: The private names that the package uses without patching them, and the parameters that it passes or reads.
_USED = {
    "transformers.modeling_utils:LoadStateDictConfig": "pretrained_model_name_or_path download_kwargs weight_mapping "
    "hf_quantizer device_map disable_mmap ignore_mismatched_sizes sharded_metadata",
    "transformers.conversion_mapping:get_model_conversion_mapping": "model add_legacy",
    "transformers.integrations.accelerate:load_offloaded_parameter": "",
    "transformers.initialization:meta_device_safe_creation_ops": "",
    f"{_MODEL}._from_config": "",
    f"{_MODEL}._get_dtype_plan": "",
    f"{_MODEL}.should_save_on_this_rank": "",
    f"{_LOADING}:WeightConverter._scoped_match": "",
    f"{_LOADING}:WeightRenaming": "",
    f"{_LOADING}:PrefixChange": "",
    f"{_LOADING}:Transpose": "",
    f"{_LOADING}:Concatenate": "",
    f"{_LOADING}:MergeModulelist": "",
    f"{_LOADING}:revert_weight_conversion": "",
    f"{_LOADING}:WeightTransform.rename_source_key": "",
    f"{_LOADING}:build_glob_alternation": "",
    f"{_LOADING}:dot_natural_key": "",
}


def patch_transformers(modeling_utils: ModuleType) -> None:
    """Patch the loading, saving and sampling of models, and register the quantizer. Calling this again does nothing.

    If a private name has changed, only `from_pretrained` is patched, to refuse the checkpoints that need the others.
    """
    if vars(modeling_utils).get("_hf_quant_patched"):
        return
    vars(modeling_utils)["_hf_quant_patched"] = True
    moved = [entry.target for entry in _PATCHES if has_moved(entry.target, entry.parameters)]
    moved += [target for target, parameters in _USED.items() if has_moved(target, parameters, in_order=False)]
    process.moved_names += map(short_name, moved)
    if process.moved_names:
        patch(f"{_MODEL}.from_pretrained", _refuse_quantized)
        return
    for entry in _PATCHES:
        patch(entry.target, entry.wrapper)
    if not has_moved(generation.SAMPLING.target, generation.SAMPLING.parameters):
        patch(generation.SAMPLING.target, generation.SAMPLING.wrapper)
    import_module("hf_quant_plugin.loading.quantizer")


def patch_configs(_: ModuleType) -> None:
    """Patch the reading of config.json. A program may read a config without ever importing `modeling_utils`."""
    target = "transformers.configuration_utils:PreTrainedConfig.get_config_dict"
    if not has_moved(target):
        patch(target, _get_config_dict)


def _get_config_dict(original: Original, cls: type, *args: Any, **kwargs: Any) -> Any:
    """Check the config.json of a checkpoint in one of the formats that we load against the limits on its numbers.

    A config class builds lists as long as those numbers say. That happens before any hook of a quantizer is called.
    The config of a GGUF file is made from its metadata.
    """
    if (source := gguf.named_source(args, kwargs)) is not None:
        return gguf.config_dict(original, cls, source, kwargs)
    result = original(cls, *args, **kwargs)
    config = result[0]
    if isinstance(config, dict) and config.get("quantization_config") and not process.is_disabled():
        from hf_quant_plugin.checkpoint.readers.registry import find_declared

        declared = find_declared(config)
        if declared is not None and declared.format is not None:
            check_config(config)
    return result


def _refuse_quantized(original: Original, cls: type, *args: Any, **kwargs: Any) -> Any:
    """Run `from_pretrained` in an unsupported transformers, but raise for a checkpoint that we would load packed.

    Without the other patches, the stock loader would expand or misread such a checkpoint.
    """
    passed = kwargs.get("quantization_config")
    if passed is not None:
        needs_patches = from_pretrained.is_our_config(passed)
    else:
        needs_patches = not process.is_disabled() and _would_load_packed(args, kwargs)
    if needs_patches:
        process.require_supported_transformers()
    return original(cls, *args, **kwargs)


def _would_load_packed(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether this package would take over a `from_pretrained` with these arguments, in a supported transformers."""
    from hf_quant_plugin.checkpoint.readers.registry import find_declared
    from hf_quant_plugin.checkpoint.source import CheckpointSource
    from hf_quant_plugin.loading.takeover import is_loaded_packed_by_default

    if kwargs.get("gguf_file"):
        return False
    config: Any = kwargs.get("config")
    with suppress(OSError, ValueError, TypeError):  # The stock loader reports what is wrong with the arguments.
        source = CheckpointSource.of(args[0] if args else kwargs.get("pretrained_model_name_or_path", ""), **kwargs)
        declared = find_declared(config) if hasattr(config, "get_text_config") else source.declared
        if declared is None:
            return source.is_quantized
        return is_loaded_packed_by_default(declared) and bool(declared.settings())
    return False
