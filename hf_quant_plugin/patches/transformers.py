"""The patches of transformers.

This module is imported the moment `transformers.modeling_utils` is, perhaps from the middle of one of our own modules,
so the rest of the package is imported inside the wrappers.
"""

import inspect
from collections.abc import Callable, Iterable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

from hf_quant_plugin.checkpoint import undeclared
from hf_quant_plugin.checkpoint.limits import check_config
from hf_quant_plugin.errors import UnsupportedError
from hf_quant_plugin.loading import origin
from hf_quant_plugin.loading.config import METHOD, HfQuantConfig
from hf_quant_plugin.patches import peft as adapters
from hf_quant_plugin.patches.wrapping import moved, patch
from hf_quant_plugin.utils import process

_MODEL = "transformers.modeling_utils:PreTrainedModel"
#: The private names that the package uses without patching them, and the parameters that it passes or reads.
_USED = {
    "transformers.modeling_utils:LoadStateDictConfig": "pretrained_model_name_or_path download_kwargs weight_mapping "
    "hf_quantizer device_map disable_mmap ignore_mismatched_sizes sharded_metadata",
    "transformers.conversion_mapping:get_model_conversion_mapping": "model add_legacy",
    "transformers.integrations.accelerate:load_offloaded_parameter": "",
    "transformers.initialization:meta_device_safe_creation_ops": "",
    **{f"{_MODEL}.{name}": "" for name in ("_from_config", "_get_dtype_plan", "should_save_on_this_rank")},
    **{
        f"transformers.core_model_loading:{name}": ""
        for name in (
            *("WeightConverter._scoped_match", "WeightRenaming", "PrefixChange", "Transpose", "Concatenate"),
            *("MergeModulelist", "revert_weight_conversion", "rename_source_key", "build_glob_alternation"),
            "dot_natural_key",
        )
    },
}


@dataclass
class _Load:
    """What the wrappers of one `from_pretrained` tell each other. The files may overturn what the config suggested."""

    #: Whether the files can still make the load ours: the config declares nothing, or transformers was left with it.
    is_open: bool = False
    #: What the config declares, if we took the load unasked and so can still give it back.
    taken: Any = None
    #: For a second try: a `quantization_config` that was found in a file of its own, or that transformers is to load.
    side_config: Any = None
    is_stock: bool = False


_load: ContextVar[_Load] = ContextVar("load")


class _FoundOurs(Exception):
    """The files showed, too late to choose a quantizer, that the load is ours."""

    def __init__(self, source: Any = None) -> None:
        self.side_config = source.declared.raw if source is not None and source.has_side_config else None


def _is_ours(quantizer_or_config: Any) -> bool:
    config = getattr(quantizer_or_config, "quantization_config", quantizer_or_config)
    return (config.get if isinstance(config, dict) else partial(getattr, config))("quant_method", None) == METHOD


def _is_packed(model: Any) -> bool:
    return _is_ours(getattr(model, "hf_quantizer", None))


def _is_ours_to_save(model: Any) -> bool:
    """Whether it has been packed or smoothed, wholly or in part. With an adapter, transformers saves that alone."""
    if getattr(model, "_hf_peft_config_loaded", False):
        return False
    history = getattr(model, "_hf_quant_history", None)
    if history is not None and (history.recipe is not None or history.folds):
        return True
    return any(_is_packed(m) or hasattr(type(m), "stored_tensors") for m in model.modules())


# Loading


def _get_hf_quantizer(
    original: Any,
    config: Any,
    passed: Any,
    device_map: Any,
    weights_only: Any,
    user_agent: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    asked, quantizer, load = _is_ours(passed), None, _load.get(_Load())
    if load.side_config is not None:
        config.quantization_config = load.side_config
    if asked and isinstance(passed, dict):
        passed = HfQuantConfig.from_dict(passed)
    is_free = passed is None and not (load.is_stock or process.is_disabled())
    may_take = (asked or is_free) and not kwargs.get("gguf_file")
    load.is_open = may_take and not _may_be_quantized(config)
    if not may_take:
        if _is_ours(getattr(config, "quantization_config", None)):
            config.quantization_config = config.quantization_config.to_dict()
    elif asked and passed.recipe is not None:
        from hf_quant_plugin.make.oneshot.while_loading import RecipeQuantizer

        quantizer = RecipeQuantizer(passed, config)
    elif asked or _may_be_quantized(config):
        from hf_quant_plugin.checkpoint.readers.registry import find_declared
        from hf_quant_plugin.loading.takeover import choose_quantizer

        declared = find_declared(config)
        quantizer = choose_quantizer(config, passed, device_map)
        load.is_open |= quantizer is None
        load.taken = None if asked or quantizer is None else declared
    if quantizer is None:
        return original(config, passed, device_map, weights_only, user_agent, *args, **kwargs)
    user_agent["quant"] = METHOD
    return quantizer, config, device_map


def _may_be_quantized(config: Any) -> bool:
    parts = (config, config.get_text_config(decoder=True))
    return any(getattr(part, key, None) for part in parts for key in ("quantization_config", "compression_config"))


def _get_resolved_checkpoint_files(original: Any, *args: Any, **kwargs: Any) -> Any:
    load, method = _load.get(_Load()), (kwargs.get("user_agent") or {}).get("quant")
    # An adapter's files may be resolved later in the same load.
    is_open, load.is_open = load.is_open, False
    try:
        files, sharded = original(*args, **kwargs)
    except OSError:
        source = _quantized_source(kwargs) if method == METHOD or (method is None and is_open) else None
        if source is None or (kwargs.get("use_safetensors") and source.is_pickled):
            raise
        if method != METHOD or (is_open and source.has_side_config):
            raise _FoundOurs(source) from None
        return list(map(str, source.weight_files)), None
    if is_open and files:
        names = undeclared.tensor_names(files[0], sharded)
        # transformers would drop the scales of vLLM's FP8 checkpoints.
        if method in ("fp8", "mxfp8") and any(name.endswith(".weight_scale") for name in names):
            raise _FoundOurs
        if method in (None, METHOD) and undeclared.may_have_side_config(files[0], names):
            source = _quantized_source(kwargs)
            if source is not None and source.has_side_config:
                raise _FoundOurs(source)
    return files, sharded


def _quantized_source(arguments: dict[str, Any]) -> Any:
    """The CheckpointSource, if it is quantized and has weights, be it under a name that transformers does not know."""
    from hf_quant_plugin.checkpoint.source import CheckpointSource

    with suppress(OSError, ValueError):
        location = {**arguments["download_kwargs"], "variant": arguments.get("variant")}
        source = CheckpointSource.of(arguments["pretrained_model_name_or_path"], **location)
        return source if source.weight_files and source.is_quantized else None
    return None


def _get_dtype(
    original: Any,
    dtype: Any,
    files: Any,
    config: Any,
    sharded: Any,
    state: Any,
    weights_only: bool,
    quantizer: Any = None,
) -> Any:
    # Without a dtype in the config, transformers opens the first file itself and takes the first float it sees.
    if _is_ours(quantizer) and files and dtype == "auto" and getattr(config, "dtype", None) is None:
        from hf_quant_plugin.checkpoint.tensors import largest_weight_dtype, open_files

        dtype = largest_weight_dtype(open_files(files))
    return original(dtype, files, config, sharded, state, weights_only, quantizer)


def _from_pretrained(original: Any, cls: type, *args: Any, **kwargs: Any) -> Any:
    token = _load.set(load := _Load())
    try:
        try:
            return original(cls, *args, **kwargs)
        except _FoundOurs as found:
            load.side_config = found.side_config
            kwargs.update(quantization_config=kwargs.get("quantization_config") or HfQuantConfig(), weights_only=True)
        except UnsupportedError as error:
            from hf_quant_plugin.formats.compressed_tensors import StockFeatureError
            from hf_quant_plugin.loading.takeover import fall_back

            if load.taken is None or not isinstance(error, StockFeatureError):
                raise
            fall_back(error, load.taken)
            load.is_stock = True
        return original(cls, *args, **kwargs)
    finally:
        _load.reset(token)


def _load_pretrained_model(
    original: Any, model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, *args: Any, **kwargs: Any
) -> Any:
    files = checkpoint_files  # `load_adapter` passes it by this name

    def proceed(tensors: Any, files: Any) -> Any:
        return original(model, tensors, files, load_config, *args, **kwargs)

    if getattr(model, "peft_config", None):
        expected = kwargs.get("expected_keys") or ()
        state_dict, load_config = adapters.before_transformers_loads(model, state_dict, files, load_config, expected)
        return proceed(state_dict, files)
    if _is_packed(model):
        return proceed(state_dict, files)
    quantizer = load_config.hf_quantizer
    if process.is_disabled() and not _is_ours(quantizer):
        return proceed(state_dict, files)
    origin.record_origin(model, load_config, files)
    is_read_as_dense = quantizer is None or not quantizer.pre_quantized
    if is_read_as_dense:
        names = state_dict or (undeclared.tensor_names(files[0], load_config.sharded_metadata) if files else ())
        _refuse_dropped_scales(model, names, load_config)
    if _is_ours(quantizer):
        loaded = quantizer.load_tensors(model, state_dict, files, load_config, proceed)
    else:
        loaded = proceed(state_dict, files)
    if is_read_as_dense:
        # The names in a single pickle are known only now.
        _refuse_dropped_scales(model, loaded[0].unexpected_keys, load_config)
    return loaded


def _refuse_dropped_scales(model: Any, tensors: Iterable[str], load_config: Any) -> None:
    """Raise if a weight of the model is stored quantized. transformers would cast its codes and drop its scales."""
    weights = undeclared.quantized_weights(tensors)
    if not weights:
        return
    from hf_quant_plugin.modeling.names import MemoryNames

    names = MemoryNames(load_config.weight_mapping or (), model.state_dict().keys(), model.base_model_prefix)
    for tensor, weight in sorted(weights.items()):
        is_loaded = names.of(weight)[0] or names.of_expert(weight.removesuffix(".weight"))
        # The model's own code may define a tensor of such a name.
        if is_loaded and names.of(tensor, convert=False)[0] is None:
            source = load_config.pretrained_model_name_or_path or "The state dict"
            reason = undeclared.undeclared_quantization(tensor, _unread_config(model, load_config))
            raise UnsupportedError(f"{source} cannot be read: {reason}")


def _unread_config(model: Any, load_config: Any) -> bool:
    """Whether transformers has passed over a `quantization_config`, as it does if it does not know the method."""
    return load_config.hf_quantizer is None and _may_be_quantized(model.config)


# Methods of a quantized model


def _save_pretrained(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    has_adapter, is_ours = getattr(model, "_hf_peft_config_loaded", False), _is_ours_to_save(model)
    # transformers saves an adapter, or a dense model with folded scales, and the fold record goes with either.
    if not (has_adapter or is_ours or origin.fold_record_of(model) is not None):
        return original(model, *args, **kwargs)
    _, *given = inspect.signature(original).bind(model, *args, **kwargs).arguments.items()
    arguments = dict(given)
    if not is_ours:
        if arguments.get("is_main_process", True):
            adapters.record_folds(model, [arguments["save_directory"]])
        return original(model, *args, **kwargs)
    arguments = {**arguments.pop("kwargs", {}), **arguments}
    if arguments.get("push_to_hub"):
        from hf_quant_plugin.make.workflows.publish import save_and_push

        return save_and_push(model, **arguments)
    from hf_quant_plugin.write.saving.save_pretrained import save_model

    save_model(model, **arguments)
    return None


def _push_to_hub(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    if not _is_ours_to_save(model):
        return original(model, *args, **kwargs)
    from hf_quant_plugin.make.workflows.publish import push_model

    return push_model(model, *args, **kwargs)


def _cast(original: Any, model: Any, *args: Any) -> Any:
    """transformers refuses `half` and `float` on quantized models, but packed layers keep their tensors as they are."""
    from torch.nn import Module

    return (getattr(Module, original.__name__) if _is_packed(model) else original)(model, *args)


def _num_parameters(
    original: Any, model: Any, only_trainable: bool = False, exclude_embeddings: bool = False, **kwargs: Any
) -> Any:
    count = original(model, only_trainable, exclude_embeddings, **kwargs)
    if only_trainable or not any(hasattr(type(module), "stored_tensors") for module in model.modules()):
        return count
    from hf_quant_plugin.modeling.ties import count_packed_weights

    return count + count_packed_weights(model, exclude_embeddings)


#: What is patched, its wrapper, and the parameters that the wrapper needs it to have, in this order.
_PATCHES: dict[str, tuple[Callable[..., Any], str]] = {
    "transformers.modeling_utils:get_hf_quantizer": (
        _get_hf_quantizer,
        "config quantization_config device_map weights_only user_agent",
    ),
    "transformers.modeling_utils:_get_resolved_checkpoint_files": (
        _get_resolved_checkpoint_files,
        "pretrained_model_name_or_path variant use_safetensors user_agent download_kwargs",
    ),
    "transformers.modeling_utils:_get_dtype": (
        _get_dtype,
        "dtype checkpoint_files config sharded_metadata state_dict weights_only hf_quantizer",
    ),
    f"{_MODEL}.from_pretrained": (_from_pretrained, ""),
    f"{_MODEL}._load_pretrained_model": (_load_pretrained_model, "model state_dict checkpoint_files load_config"),
    f"{_MODEL}.save_pretrained": (_save_pretrained, "self save_directory"),
    f"{_MODEL}.push_to_hub": (_push_to_hub, ""),
    f"{_MODEL}.num_parameters": (_num_parameters, "self only_trainable exclude_embeddings"),
    f"{_MODEL}.half": (_cast, ""),
    f"{_MODEL}.float": (_cast, ""),
}


def patch_transformers(utils: Any) -> None:
    """Apply all the patches, or none if a private name has moved. Calling it again does nothing."""
    if getattr(utils, "_hf_quant_registered", False):
        return
    utils._hf_quant_registered = True
    process.moved_names += moved({name: needed for name, (_, needed) in _PATCHES.items()}, _USED)
    if process.moved_names:
        patch(f"{_MODEL}.from_pretrained", _refuse_quantized)
        return
    for name, (wrapper, _) in _PATCHES.items():
        patch(name, wrapper)
    import_module("hf_quant_plugin.loading.quantizer")


def patch_configs(configs: Any) -> None:
    """A config class builds lists as long as its numbers say, before any model is loaded."""
    name = "transformers.configuration_utils:PreTrainedConfig.get_config_dict"
    if not any(moved({name: ""}, {})):
        patch(name, _get_config_dict)


def _get_config_dict(original: Any, *args: Any, **kwargs: Any) -> Any:
    found = original(*args, **kwargs)
    if isinstance(found[0], dict) and found[0].get("quantization_config") and not process.is_disabled():
        check_config(found[0])
    return found


def _refuse_quantized(original: Any, cls: type, *args: Any, **kwargs: Any) -> Any:
    """Without the patches, the stock loader would expand or misread the checkpoints that are ours."""
    from hf_quant_plugin.checkpoint.readers.registry import find_declared
    from hf_quant_plugin.checkpoint.source import CheckpointSource
    from hf_quant_plugin.loading.takeover import is_ours

    ours, config = _is_ours(kwargs.get("quantization_config")), kwargs.get("config")
    if kwargs.get("quantization_config") is None and not process.is_disabled():
        with suppress(OSError, ValueError, TypeError):
            source = CheckpointSource.of(args[0] if args else kwargs.get("pretrained_model_name_or_path", ""), **kwargs)
            declared = find_declared(config) if hasattr(config, "get_text_config") else source.declared
            ours = source.is_quantized if declared is None else is_ours(declared) and bool(declared.settings())
    if ours:
        process.require_supported_transformers()
    return original(cls, *args, **kwargs)
