"""Loading a checkpoint without knowing its class."""

from os import PathLike
from pathlib import Path
from typing import Any

import transformers
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.utils import cached_file

from hf_quant_plugin._registration import is_disabled
from hf_quant_plugin.checkpoint.readers import neural_compressor
from hf_quant_plugin.checkpoint.readers.table import find_settings
from hf_quant_plugin.errors import CheckpointError, UnsupportedError
from hf_quant_plugin.loading.config import HfQuantConfig

#: The arguments of `from_pretrained` that say where files come from.
HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
#: For a config that names no class of transformers, the most complete model first.
_AUTO_CLASSES = (
    "AutoModelForImageTextToText",
    "AutoModelForSpeechSeq2Seq",
    "AutoModelForSeq2SeqLM",
    "AutoModelForCausalLM",
    "AutoModelForMaskedLM",
    "AutoModel",
)
Source = str | PathLike[str]


def hub_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {key: kwargs[key] for key in HUB_OPTIONS if kwargs.get(key) is not None}


def fetch(source: Source, name: str, **kwargs: Any) -> Path | None:
    """One file of a folder or a Hub repository, or None if it has no such file."""
    text = str(source)
    if Path(text).is_file():
        raise CheckpointError(f"{text} is a file; pass the folder that holds the checkpoint.")
    if not Path(text).is_dir() and (text.startswith(("/", ".", "~")) or text.count("/") > 1 or "\\" in text):
        raise CheckpointError(f"There is no folder {text}; pass a checkpoint's folder or its Hub id.")
    path = cached_file(text, name, _raise_exceptions_for_missing_entries=False, **hub_options(kwargs))
    return None if path is None else Path(path)


def model_class(config: Any) -> Any:
    """The class that a checkpoint was saved from, or else the Auto class that fits it best."""
    saved, remote = getattr(config, "architectures", None) or [], getattr(config, "auto_map", None) or {}
    for name in saved:
        cls: Any = getattr(transformers, str(name), None)
        if getattr(cls, "config_class", None) is type(config) and issubclass(cls, PreTrainedModel):
            return cls
    exact = [auto for auto, path in remote.items() if str(path).rpartition(".")[2] in saved]
    for name in [*exact, *(auto for auto in _AUTO_CLASSES if auto in remote)]:
        if name.startswith("AutoModel") and hasattr(transformers, name):
            return getattr(transformers, name)
    for name in _AUTO_CLASSES:
        if type(config) in (auto := getattr(transformers, name))._model_mapping:
            return auto
    raise UnsupportedError(f"No model class is known for {type(config).__name__}; call its own from_pretrained.")


def _config_home(source: Source, base_model: Source | None, kwargs: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Where config.json is, and the options that fetch it."""
    options = hub_options(kwargs)
    if fetch(source, "config.json", **options) is not None:
        return str(source), options
    if base_model is None:
        raise CheckpointError(
            f"{source} has no config.json. If Neural Compressor wrote it, name the model that it was made from: "
            "base_model=..., or --base-model on the command line."
        )
    # A revision or a subfolder is the checkpoint's.
    options = {key: value for key, value in options.items() if key not in ("revision", "subfolder")}
    if fetch(base_model, "config.json", **options) is None:
        raise CheckpointError(f"Neither {source} nor the base model {base_model} has a config.json.")
    return str(base_model), options


def load_config(source: Source, base_model: Source | None = None, **kwargs: Any) -> Any:
    home, options = _config_home(source, base_model, kwargs)
    return AutoConfig.from_pretrained(home, trust_remote_code=kwargs.get("trust_remote_code"), **options)


def load(source: Source, base_model: Source | None = None, backend: str | None = None, **kwargs: Any) -> Any:
    """`from_pretrained` of the right class, for a folder or a Hub id, quantized or dense.

    `base_model` supplies config.json where the checkpoint has none. Other arguments go to `from_pretrained`.
    """
    if not isinstance(config := kwargs.get("config"), PreTrainedConfig):
        config = load_config(config or source, base_model, **kwargs)
    if fetch(source, "config.json", **kwargs) is None:
        kwargs["config"] = config
        kwargs.setdefault("generation_config", _generation_config(config, source, base_model, kwargs))
    passed = kwargs.pop("quantization_config", None)
    if passed is None and backend not in (None, "auto") and not is_disabled():
        passed = HfQuantConfig(backend)
    if isinstance(passed, HfQuantConfig) and passed.recipe is None:
        raw, *_ = find_settings([vars(config), vars(config.get_text_config(decoder=True))])
        dense = raw is None and fetch(source, neural_compressor.CONFIG_FILE, **kwargs) is None
        passed = None if dense else passed
    if passed is not None:
        kwargs["quantization_config"] = passed
    return model_class(config).from_pretrained(str(source), **kwargs)


def _generation_config(config: Any, source: Source, base_model: Source | None, kwargs: dict[str, Any]) -> Any:
    home, options = _config_home(source, base_model, kwargs) if base_model else (str(source), hub_options(kwargs))
    if fetch(home, "generation_config.json", **options) is None:
        return GenerationConfig.from_model_config(config)
    return GenerationConfig.from_pretrained(home, **options)
