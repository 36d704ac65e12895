"""The patches of `from_pretrained` and its steps, which hand a quantized checkpoint to `PackedQuantizer`."""

from collections.abc import Iterable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from hf_quant_plugin.checkpoint import undeclared
from hf_quant_plugin.errors import UnsupportedError
from hf_quant_plugin.loading.config import METHOD, HfQuantConfig
from hf_quant_plugin.loading.model_state import is_packed_model
from hf_quant_plugin.loading.origin import record_gguf_origin, record_origin
from hf_quant_plugin.patches import gguf
from hf_quant_plugin.patches.peft_folds import before_transformers_loads
from hf_quant_plugin.patches.wrapping import Original, Patch
from hf_quant_plugin.utils import process

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import PreTrainedConfig, PreTrainedModel
    from transformers.modeling_utils import LoadStateDictConfig

    from hf_quant_plugin.checkpoint.readers.registry import Declared
    from hf_quant_plugin.checkpoint.source import CheckpointSource, GgufSource
    from hf_quant_plugin.loading.takeover import DeviceMap


@dataclass
class _Call:
    """The state that the wrappers share during one call of `from_pretrained`.

    transformers chooses the quantizer by config.json alone, and the weight files may then show that the choice was
    wrong. The load is then run a second time.
    """

    #: Whether the user left the dtype to the checkpoint.
    has_auto_dtype: bool = False
    #: The model's config, if our quantizer was chosen and the dtype is still to be read from the weight files.
    config_without_dtype: "PreTrainedConfig | None" = None
    #: Whether the files can still make us take the load: the config declares nothing, or we left it to transformers.
    files_may_decide: bool = False
    #: What the config declares, if we took the load without being asked to and so may still give it back.
    taken_unasked: "Declared | None" = None
    #: For the second run, a `quantization_config` that was found in a file of its own.
    side_config: Any = None
    #: For the second run, whether the load was given back to transformers' stock loader.
    is_given_back: bool = False
    #: The GGUF file that is being loaded. transformers is given the folder with its config instead.
    gguf: "GgufSource | None" = None


_current_call: ContextVar[_Call] = ContextVar("from_pretrained")
#: The name of the adapter that transformers' `load_adapter` is loading.
_current_adapter: ContextVar[str] = ContextVar("load_adapter", default="default")


class _RestartPacked(Exception):
    """The signal to run the load again with our quantizer, because the weight files show that it is needed."""

    def __init__(self, source: "CheckpointSource | None" = None) -> None:
        self.side_config = None
        if source is not None and source.has_side_config and source.declared is not None:
            self.side_config = source.declared.raw


def is_our_config(quantization_config: object) -> bool:
    """Whether a `quantization_config` is an HfQuantConfig, or the dict form of one."""
    if isinstance(quantization_config, dict):
        return quantization_config.get("quant_method") == METHOD
    return getattr(quantization_config, "quant_method", None) == METHOD


def _from_pretrained(original: Original, cls: type, *args: Any, **kwargs: Any) -> Any:
    """Run `from_pretrained`, and run it again if the weight files show that it needs another quantizer.

    transformers chooses the quantizer before it looks for the files, and has no hook that can change the choice.
    """
    dtype = kwargs.get("dtype") or kwargs.get("torch_dtype")
    call = _Call(has_auto_dtype=dtype in (None, "auto"))
    if (source := _gguf_to_load(args, kwargs)) is not None:
        args, kwargs = _arguments_for_gguf(source, args, kwargs)
        call.gguf, call.side_config = source, source.declared and source.declared.raw
    token = _current_call.set(call)
    try:
        try:
            return original(cls, *args, **kwargs)
        except _RestartPacked as restart:
            call.side_config = restart.side_config
            kwargs.update(quantization_config=kwargs.get("quantization_config") or HfQuantConfig(), weights_only=True)
        except UnsupportedError as error:
            from hf_quant_plugin.formats.compressed_tensors import StockFeatureError
            from hf_quant_plugin.loading.takeover import fall_back

            if call.taken_unasked is None or not isinstance(error, StockFeatureError):
                raise
            fall_back(error, call.taken_unasked)
            call.is_given_back = True
        return original(cls, *args, **kwargs)
    finally:
        _current_call.reset(token)


def _gguf_to_load(args: tuple[Any, ...], kwargs: dict[str, Any]) -> "GgufSource | None":
    """The GGUF file that this package loads for these arguments of `from_pretrained`, or None.

    transformers keeps a load with its own `GgufConfig`, and one that it runs packed.
    """
    passed = kwargs.get("quantization_config")
    is_asked = is_our_config(passed)
    if (passed is not None and not is_asked) or (source := gguf.named_source(args, kwargs, is_asked)) is None:
        return None
    from hf_quant_plugin.loading.takeover import stock_loader_keeps_gguf_packed

    may_leave = not is_asked and kwargs.get("gguf_file")
    return None if may_leave and stock_loader_keeps_gguf_packed(source.gguf.architecture) else source


def _arguments_for_gguf(
    source: "GgufSource", args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments with which `from_pretrained` loads a GGUF file as it does any other checkpoint."""
    kwargs = gguf.without_place(kwargs)
    passed = kwargs.pop("quantization_config", None) or HfQuantConfig()
    passed = HfQuantConfig.from_dict(passed) if isinstance(passed, dict) else passed
    if passed.recipe is not None:
        raise UnsupportedError(
            "A GGUF file cannot be quantized while it loads. Pass it to `hf-quant quantize`, or load it first and "
            "call hf_quant_plugin.quantize."
        )
    if source.is_quantized:
        kwargs["quantization_config"] = passed
    return (str(source.folder), *args[1:]), kwargs


def _get_hf_quantizer(
    original: Original,
    config: "PreTrainedConfig",
    passed: Any,
    device_map: "DeviceMap",
    weights_only: bool,
    user_agent: dict[str, Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Choose our quantizer for a checkpoint that we load packed, or for a recipe, and else let transformers choose.

    `register_quantizer` cannot do this: it refuses the names that transformers has a quantizer for, such as `gptq`.
    `passed` is the user's `quantization_config`.
    """
    call = _current_call.get(_Call())
    if call.side_config is not None:
        config.quantization_config = call.side_config
    is_asked = is_our_config(passed)
    if is_asked and isinstance(passed, dict):
        passed = HfQuantConfig.from_dict(passed)
    is_left_to_us = passed is None and not call.is_given_back and not process.is_disabled()
    may_take = (is_asked or is_left_to_us) and not kwargs.get("gguf_file")
    call.files_may_decide = may_take and not _declares_quantization(config)
    call.config_without_dtype = None

    quantizer: Any = None
    if not may_take:
        if is_our_config(getattr(config, "quantization_config", None)):
            config.quantization_config = config.quantization_config.to_dict()
    elif is_asked and passed.recipe is not None:
        from hf_quant_plugin.make.oneshot.while_loading import RecipeQuantizer

        quantizer = RecipeQuantizer(passed, config)
    elif is_asked or _declares_quantization(config):
        from hf_quant_plugin.checkpoint.readers.registry import find_declared
        from hf_quant_plugin.loading.takeover import choose_quantizer

        declared = find_declared(config)
        quantizer = choose_quantizer(config, passed, device_map)
        call.files_may_decide |= quantizer is None
        call.taken_unasked = None if is_asked or quantizer is None else declared
    if quantizer is None:
        return original(config, passed, device_map, weights_only, user_agent, *args, **kwargs)
    if call.has_auto_dtype and getattr(config, "dtype", None) is None:
        call.config_without_dtype = config
    user_agent["quant"] = METHOD
    return quantizer, config, device_map


def _declares_quantization(config: "PreTrainedConfig") -> bool:
    """Whether the config or its text config has a key that may describe quantization. This needs no heavy import."""
    parts = (config, config.get_text_config(decoder=True))
    return any(getattr(part, key, None) for part in parts for key in ("quantization_config", "compression_config"))


def _get_resolved_checkpoint_files(original: Original, *args: Any, **kwargs: Any) -> Any:
    """Find the checkpoint's weight files, and act on what they show: a format that config.json omits, and the dtype.

    No hook sees the files before the model is built. In particular `HfQuantizer.update_dtype` gets no files, and
    cannot tell a dtype that the user asked for from one that transformers has guessed.
    """
    call = _current_call.get(_Call())
    files_may_decide = call.files_may_decide
    config = call.config_without_dtype
    # The files of an adapter may be resolved later in the same load, and they decide nothing.
    call.files_may_decide = False
    call.config_without_dtype = None

    if call.gguf is not None and kwargs.get("pretrained_model_name_or_path") == str(call.gguf.folder):
        return [str(file) for file in call.gguf.weight_files], None
    method = (kwargs.get("user_agent") or {}).get("quant")
    try:
        files, sharded_metadata = original(*args, **kwargs)
    except OSError:
        files = _files_under_other_names(kwargs, method, files_may_decide)
        sharded_metadata = None
        if files is None:
            raise
    else:
        if files_may_decide and files:
            _restart_if_quantized(kwargs, method, files, sharded_metadata)
    if config is not None and files:
        from hf_quant_plugin.checkpoint.tensors import largest_weight_dtype, open_files

        # transformers would take the dtype of the first float tensor in the first file, which may be a scale.
        config.dtype = largest_weight_dtype(open_files(files))
    return files, sharded_metadata


def _files_under_other_names(arguments: dict[str, Any], method: str | None, files_may_decide: bool) -> list[str] | None:
    """The weight files of a quantized checkpoint in which transformers found none, or None if there are none to load.

    `method` is that of the quantizer that was chosen. If it is not ours yet, this function restarts the load.
    """
    if method != METHOD and not (method is None and files_may_decide):
        return None
    source = _quantized_source(arguments)
    if source is None or (arguments.get("use_safetensors") and source.is_pickled):
        return None
    if method != METHOD or (files_may_decide and source.has_side_config):
        raise _RestartPacked(source) from None
    return [str(file) for file in source.weight_files]


def _restart_if_quantized(
    arguments: dict[str, Any], method: str | None, files: list[str], sharded_metadata: dict[str, Any] | None
) -> None:
    """Restart the load with our quantizer if the names of the stored tensors show that it is needed."""
    names = undeclared.tensor_names(files[0], sharded_metadata)
    # transformers would drop the scales of vLLM's FP8 checkpoints.
    if method in ("fp8", "mxfp8") and any(name.endswith(".weight_scale") for name in names):
        raise _RestartPacked
    if method in (None, METHOD) and undeclared.may_have_side_config(files[0], names):
        source = _quantized_source(arguments)
        if source is not None and source.has_side_config:
            raise _RestartPacked(source)


def _quantized_source(arguments: dict[str, Any]) -> "CheckpointSource | None":
    """The checkpoint that the arguments of `_get_resolved_checkpoint_files` name, if it has quantized weights."""
    from hf_quant_plugin.checkpoint.source import CheckpointSource

    with suppress(OSError, ValueError):
        location = {**arguments["download_kwargs"], "variant": arguments.get("variant")}
        source = CheckpointSource.of(arguments["pretrained_model_name_or_path"], **location)
        return source if source.weight_files and source.is_quantized else None
    return None


def _load_adapter(
    original: Original,
    model: "PreTrainedModel",
    peft_model_id: str | None = None,
    adapter_name: str | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Run `load_adapter`, and keep the adapter's name for `_load_pretrained_model`, to which it is not passed on."""
    token = _current_adapter.set("default" if adapter_name is None else adapter_name)
    try:
        return original(model, peft_model_id, adapter_name, *args, **kwargs)
    finally:
        _current_adapter.reset(token)


def _load_pretrained_model(
    original: Original,
    model: "PreTrainedModel",
    state_dict: "dict[str, Tensor] | None",
    checkpoint_files: list[str] | None,
    load_config: "LoadStateDictConfig",
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Load a model's tensors through our quantizer if it has one, and rescale those of an adapter.

    A quantizer's load operations work on Parameters, whereas packed tensors must stay mapped from their file. Dense
    models have no quantizer and so no hook. For them too this records the origin, which `quantize` and adapters need,
    and refuses quantized tensors that no config declares.
    """

    def stock_load(tensors: Any, files: list[str] | None) -> Any:
        return original(model, tensors, files, load_config, *args, **kwargs)

    if getattr(model, "peft_config", None):  # The caller is transformers' `load_adapter`.
        name = _current_adapter.get()
        state_dict, load_config = before_transformers_loads(model, state_dict, checkpoint_files, load_config, name)
        return stock_load(state_dict, checkpoint_files)
    quantizer: Any = load_config.hf_quantizer
    is_our_quantizer = is_our_config(getattr(quantizer, "quantization_config", None))
    if is_packed_model(model) or (process.is_disabled() and not is_our_quantizer):
        return stock_load(state_dict, checkpoint_files)

    if (source := _current_call.get(_Call()).gguf) is not None:
        record_gguf_origin(model, source)
        if not is_our_quantizer:
            return stock_load(source.tensors(), None)
    record_origin(model, load_config, checkpoint_files)
    is_read_as_dense = quantizer is None or not quantizer.pre_quantized
    if is_read_as_dense and state_dict:
        _refuse_dropped_scales(model, state_dict, load_config)
    elif is_read_as_dense and checkpoint_files:
        names = undeclared.tensor_names(checkpoint_files[0], load_config.sharded_metadata)
        _refuse_dropped_scales(model, names, load_config)
    if is_our_quantizer:
        loaded = quantizer.load_tensors(model, state_dict, checkpoint_files, load_config, stock_load)
    else:
        loaded = stock_load(state_dict, checkpoint_files)
    if is_read_as_dense:
        # The names in a single pickle are known only now.
        _refuse_dropped_scales(model, loaded[0].unexpected_keys, load_config)
    return loaded


def _refuse_dropped_scales(model: "PreTrainedModel", keys: Iterable[str], load_config: "LoadStateDictConfig") -> None:
    """Raise if the stored `keys` show that a weight is quantized. transformers would cast it, and drop its scales."""
    weights = undeclared.quantized_weights(keys)
    if not weights:
        return
    from hf_quant_plugin.modeling.names import MemoryNames

    names = MemoryNames(load_config.weight_mapping or (), model.state_dict().keys(), model.base_model_prefix)
    # transformers passes over a `quantization_config` whose method it does not know.
    has_unread_config = load_config.hf_quantizer is None and _declares_quantization(model.config)
    for key, weight in sorted(weights.items()):
        is_loaded = names.of(weight)[0] or names.of_expert(weight.removesuffix(".weight"))
        # The model's own code may define a tensor of such a name.
        if is_loaded and names.of(key, convert=False)[0] is None:
            source = load_config.pretrained_model_name_or_path or "The state dict"
            reason = undeclared.undeclared_quantization(key, has_unread_config)
            raise UnsupportedError(f"{source} cannot be read: {reason}")


PATCHES = (
    Patch("transformers.modeling_utils:PreTrainedModel.from_pretrained", _from_pretrained),
    Patch(
        "transformers.modeling_utils:get_hf_quantizer",
        _get_hf_quantizer,
        "config quantization_config device_map weights_only user_agent",
    ),
    Patch(
        "transformers.modeling_utils:_get_resolved_checkpoint_files",
        _get_resolved_checkpoint_files,
        "pretrained_model_name_or_path variant use_safetensors user_agent download_kwargs",
    ),
    Patch(
        "transformers.modeling_utils:PeftAdapterMixin.load_adapter", _load_adapter, "self peft_model_id adapter_name"
    ),
    Patch(
        "transformers.modeling_utils:PreTrainedModel._load_pretrained_model",
        _load_pretrained_model,
        "model state_dict checkpoint_files load_config",
    ),
)
