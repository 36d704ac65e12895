"""Where the plugin enters transformers. Each wrapper steps aside unless the checkpoint or the config is ours.

This module is imported the moment `transformers.modeling_utils` is, perhaps from the middle of one of our own modules,
so the rest of the package is imported inside the wrappers.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from importlib import import_module
from typing import Any

from hf_quant_plugin._registration import is_disabled, push_model
from hf_quant_plugin.loading.config import METHOD, HfQuantConfig

_INC_FILES = ("quantized_weight.pt", "qconfig.json")


class _FoundNeuralCompressor(Exception):
    """The files showed, too late to choose a quantizer, that the load is ours."""


def is_ours(quantizer_or_config: Any) -> bool:
    config = getattr(quantizer_or_config, "quantization_config", quantizer_or_config)
    return getattr(config, "quant_method", None) == METHOD


def _choose_quantizer(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def get_hf_quantizer(
        config: Any, passed: Any, device_map: Any, weights_only: Any, user_agent: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if isinstance(passed, dict) and passed.get("quant_method") == METHOD:
            passed = HfQuantConfig.from_dict(passed)
        asked = is_ours(passed)
        if not kwargs.get("gguf_file") and (asked or (passed is None and not is_disabled())):
            holders = (config, config.get_text_config(decoder=True))
            if asked or any(
                getattr(c, key, None) for c in holders for key in ("quantization_config", "compression_config")
            ):
                from hf_quant_plugin.checkpoint.readers.table import choose

                if (quantizer := choose(config, passed)) is not None:
                    user_agent["quant"] = METHOD
                    return quantizer, config, device_map
        elif is_ours(getattr(config, "quantization_config", None)):
            config.quantization_config = config.quantization_config.to_dict()
        return original(config, passed, device_map, weights_only, user_agent, *args, **kwargs)

    return get_hf_quantizer


def _find_files(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def resolve(*args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except OSError:
            method = kwargs.get("user_agent", {}).get("quant")
            if method != METHOD and (method is not None or is_disabled()):
                raise
            files = _neural_compressor_files(kwargs)
            if files is None:
                raise
        if method != METHOD:
            raise _FoundNeuralCompressor
        return files, None

    return resolve


def _neural_compressor_files(arguments: dict[str, Any]) -> list[str] | None:
    from transformers.utils import cached_file

    def fetch(name: str) -> str | None:
        try:
            return cached_file(arguments["pretrained_model_name_or_path"], name, **arguments["download_kwargs"])
        except OSError:
            return None

    if arguments.get("use_safetensors") or arguments.get("variant"):
        return None
    # The config is read from beside the weights, where its absence gets an error of its own.
    weights, _ = map(fetch, _INC_FILES)
    return None if weights is None else [weights]


def _retry_as_ours(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def from_pretrained(cls: type, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(cls, *args, **kwargs)
        except _FoundNeuralCompressor:
            pass
        return original(cls, *args, **{**kwargs, "quantization_config": HfQuantConfig(), "weights_only": True})

    return from_pretrained


def _for_adapter(model: Any, conversions: list[Any]) -> list[Any]:
    """PEFT would stack the adapters of split experts for fused Parameters that are not there, and so lose them."""
    from transformers.core_model_loading import WeightConverter

    from hf_quant_plugin.nn.experts import SplitExperts

    if not any(isinstance(module, SplitExperts) for module in model.modules()):
        return conversions
    return [c for c in conversions if not (isinstance(c, WeightConverter) and "experts.*" in c.source_patterns[0])]


def _load_tensors(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def load(model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, *args: Any, **kwargs: Any) -> Any:
        def proceed(tensors: Any, files: Any) -> Any:
            return original(model, tensors, files, load_config, *args, **kwargs)

        if _is_packed(model):
            # Only an adapter is loaded into a model that is packed already.
            load_config = replace(load_config, weight_mapping=_for_adapter(model, load_config.weight_mapping or []))
        elif is_ours(load_config.hf_quantizer):
            return load_config.hf_quantizer.load_tensors(model, state_dict, checkpoint_files, load_config, proceed)
        return proceed(state_dict, checkpoint_files)

    return load


def _read_dtype_safely(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def get_dtype(
        dtype: Any, files: Any, config: Any, sharded: Any, state_dict: Any, weights_only: bool, quantizer: Any = None
    ) -> Any:
        # Without a dtype in the config, transformers opens the first file itself and takes the first float it sees.
        if is_ours(quantizer) and files and dtype == "auto" and getattr(config, "dtype", None) is None:
            from hf_quant_plugin.checkpoint.readers.table import stored_dtype

            dtype = stored_dtype(files)
        return original(dtype, files, config, sharded, state_dict, weights_only, quantizer)

    return get_dtype


def _is_packed(model: Any) -> bool:
    return is_ours(getattr(model, "hf_quantizer", None))


def _has_adapter(model: Any) -> bool:
    """transformers saves and pushes such a model's adapter alone."""
    return getattr(model, "_hf_peft_config_loaded", False)


def _push(original: Callable[..., Any]) -> Callable[..., Any]:
    return _if_ours(original, lambda self, *a, **k: (original if _has_adapter(self) else push_model)(self, *a, **k))


def _save(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def save_pretrained(self: Any, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_packed(self) or _has_adapter(self):
            return original(self, save_directory, *args, **kwargs)
        from hf_quant_plugin.loading.saving import save

        return save(self, save_directory, original, args, kwargs)

    return save_pretrained


def _if_ours(original: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return (ours if _is_packed(self) else original)(self, *args, **kwargs)

    return method


def register(utils: Any) -> None:
    """Make `from_pretrained` keep the checkpoints that we support packed. Calling it again does nothing."""
    model = utils.PreTrainedModel
    if getattr(utils, "_hf_quant_registered", False):
        return
    utils._hf_quant_registered = True
    utils.get_hf_quantizer = _choose_quantizer(utils.get_hf_quantizer)
    utils._get_resolved_checkpoint_files = _find_files(utils._get_resolved_checkpoint_files)
    utils._get_dtype = _read_dtype_safely(utils._get_dtype)
    model.from_pretrained = classmethod(_retry_as_ours(model.from_pretrained.__func__))
    model._load_pretrained_model = staticmethod(_load_tensors(model._load_pretrained_model))
    model.save_pretrained = _save(model.save_pretrained)
    model.push_to_hub = _push(model.push_to_hub)
    # transformers refuses these on quantized models, but packed layers keep their tensors as they are.
    model.half = _if_ours(model.half, utils.nn.Module.half)
    model.float = _if_ours(model.float, utils.nn.Module.float)
    import_module("hf_quant_plugin.loading.quantizer")


def register_with_peft(conversions: Any) -> None:
    if (original := getattr(conversions, "get_model_conversion_mapping", None)) is None:
        return

    @wraps(original)
    def mapping(model: Any, *args: Any, **kwargs: Any) -> Any:
        found = original(model, *args, **kwargs)
        return _for_adapter(model, found) if _is_packed(model) else found

    conversions.get_model_conversion_mapping = mapping
