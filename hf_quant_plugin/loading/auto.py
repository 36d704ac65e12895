"""Loading a checkpoint or an adapter without knowing the model's class."""

import copy
from collections.abc import Iterable
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

import transformers
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.utils import ADAPTER_CONFIG_NAME

from hf_quant_plugin.checkpoint.adapter_source import AdapterSource, with_adapter
from hf_quant_plugin.checkpoint.readers.registry import find_declared
from hf_quant_plugin.checkpoint.source import CheckpointSource, GgufSource, PathArgument
from hf_quant_plugin.checkpoint.undeclared import QUANTIZED_TENSOR, undeclared_quantization
from hf_quant_plugin.errors import CheckpointError, HfQuantError, UnsupportedError
from hf_quant_plugin.formats.compressed_tensors import StockFeatureError
from hf_quant_plugin.loading.adapter_class import adapters_class
from hf_quant_plugin.loading.config import HfQuantConfig
from hf_quant_plugin.utils.process import is_disabled

#: The Auto classes to try for a config that names no class of transformers. The most complete model comes first.
_AUTO_CLASSES = (
    "AutoModelForImageTextToText",
    "AutoModelForSpeechSeq2Seq",
    "AutoModelForSeq2SeqLM",
    "AutoModelForCausalLM",
    "AutoModelForMaskedLM",
    "AutoModel",
)


def model_class(config: PreTrainedConfig) -> Any:
    """The model class that a checkpoint with this config was saved from, or else the Auto class that fits it best."""
    saved = getattr(config, "architectures", None) or []
    remote = getattr(config, "auto_map", None) or {}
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


def load(
    source: PathArgument, base_model: PathArgument | None = None, backend: str | None = None, **kwargs: Any
) -> Any:
    """Load a model from a folder, a Hub id or a GGUF file, with the `from_pretrained` of the right class.

    Args:
        source: A dense or quantized checkpoint, or a PEFT adapter, for which the result is a `PeftModel`.
        base_model: For an adapter, the model to put it on, in place of the one that it names. For a checkpoint
            without a config.json, as Neural Compressor writes them, the model that it was made from.
        backend: The kernels to run on, as in `HfQuantConfig`.
        **kwargs: Further arguments for `from_pretrained`.
    """
    checkpoint = CheckpointSource.of(source, base_model, **kwargs)
    is_ours = not is_disabled() and isinstance(checkpoint, GgufSource) and checkpoint.gguf.is_supported
    if kwargs.get("gguf_file") and not is_ours:
        return transformers.AutoModelForCausalLM.from_pretrained(source, **kwargs)
    kwargs.pop("gguf_file", None)
    checkpoint.trust_remote_code = kwargs.get("trust_remote_code")  # None lets transformers ask.
    return load_source(find_adapters_base(checkpoint), backend, **kwargs)


def find_adapters_base(source: CheckpointSource) -> CheckpointSource:
    """Return `source` as an AdapterSource if it holds an adapter, and unchanged if it holds a model.

    The adapter's base is the `base_model` that was given, or else the one that its config names. A folder with both a
    model and an adapter counts as a model, and transformers then loads the two.
    """
    is_model = source.fallback is None and source.file("config.json") is not None
    return source if is_model or source.file(ADAPTER_CONFIG_NAME) is None else with_adapter(source, source.fallback)


def load_source(source: CheckpointSource, backend: str | None = None, **kwargs: Any) -> Any:
    """Load the model of a checkpoint, or the `PeftModel` of an AdapterSource. `kwargs` go to `from_pretrained`."""
    if not isinstance(source, AdapterSource):
        return _load_model(source, None, backend, **kwargs)
    # transformers itself loads the adapter of a folder that holds both a model and an adapter.
    if source.base.location == {key: value for key, value in source.location.items() if key != "merged_into"}:
        return _load_model(source.base, None, backend, **kwargs)
    if find_spec("peft") is None:
        raise HfQuantError(f"{source.name} is an adapter, which needs PEFT: pip install peft")
    from peft import PeftModel

    model = load_adapters_base(source, backend, **kwargs)
    location = {key: value for key, value in source.arguments.items() if key != "variant"}
    try:
        return PeftModel.from_pretrained(
            model, source.name, torch_device="cpu", strict_adapter_check="error", **location
        )
    except (RuntimeError, ValueError, KeyError) as error:
        if isinstance(error, HfQuantError):
            raise
        cause = " ".join(str(error).split())
        raise CheckpointError(
            f"The adapter {source.name} does not fit {source.base.name} ({cause:.400}). "
            "Name the model that it was trained on with --base-model (base_model=...)."
        ) from error


def load_adapters_base(source: AdapterSource, backend: str | None = None, **kwargs: Any) -> PreTrainedModel:
    """Load the base model of an adapter, without the adapter, in the class that the adapter was trained on."""
    own = {key: value for key, value in kwargs.items() if key not in ("revision", "subfolder")}
    return _load_model(source.base, adapters_class(source, model_class(source.base.config)), backend, **own)


def _load_model(source: CheckpointSource, cls: Any, backend: str | None, /, **kwargs: Any) -> PreTrainedModel:
    """Load a checkpoint with `cls.from_pretrained`, or with the class that it was saved from if `cls` is None."""
    config = kwargs.get("config")
    if not isinstance(config, PreTrainedConfig):
        config = source.other(config).config if config else source.config
    if source.file("config.json") is None:
        kwargs["config"] = config
        kwargs.setdefault("generation_config", generation_config(source) or GenerationConfig.from_model_config(config))

    passed = _with_backend(kwargs.pop("quantization_config", None), backend)
    declared = find_declared(config)
    is_dense = declared is None and not source.is_quantized
    if is_dense and not is_disabled():
        with suppress(CheckpointError):  # from_pretrained knows more kinds of files, and reports its own faults.
            refuse_undeclared(source, source.headers() or ())
    if passed is not None and not (is_dense and isinstance(passed, HfQuantConfig) and passed.recipe is None):
        kwargs["quantization_config"] = passed
    arguments = {"trust_remote_code": source.trust_remote_code, **kwargs, **source.arguments}
    if isinstance(source, GgufSource):
        arguments.pop("subfolder", None)  # The name has it already.
    cls = cls or model_class(config)
    if passed is None and declared is not None and declared.is_foreign and not is_disabled():
        with suppress(StockFeatureError):  # The plain load goes to the maker's loader, or says why it cannot.
            return cls.from_pretrained(source.name, **arguments, quantization_config=HfQuantConfig())
    return cls.from_pretrained(source.name, **arguments)


def refuse_undeclared(source: CheckpointSource, tensors: Iterable[str]) -> None:
    """Raise if the keys `tensors` of a checkpoint without a `quantization_config` show that it is quantized."""
    if marked := next(filter(QUANTIZED_TENSOR.search, tensors), None):
        raise UnsupportedError(f"{source.name} cannot be read: {undeclared_quantization(marked)}")


def _with_backend(passed: Any, backend: str | None) -> Any:
    """The `quantization_config` to load with, given the one that the user passed, if any, and `load`'s `backend`."""
    if backend in (None, "auto"):
        return passed
    chosen = HfQuantConfig(backend)
    if passed is None:
        return None if is_disabled() else chosen
    if not isinstance(passed, HfQuantConfig) or passed.backend not in ("auto", backend):
        raise HfQuantError(f"backend={backend!r} contradicts the quantization_config that was passed; drop one.")
    passed = copy.copy(passed)
    passed.backend = chosen.backend
    return passed


def generation_config(source: CheckpointSource) -> GenerationConfig | None:
    """The generation config that is stored with a checkpoint or with its base model, or None if neither has one."""
    path = source.file("generation_config.json")
    if path is None:
        return None if source.fallback is None else generation_config(source.fallback)
    return GenerationConfig.from_pretrained(path.parent)
