"""The patches that let the configs, tokenizers, Auto classes and pipelines of transformers read GGUF files as we do.

transformers has its own reader of such files built into each of them, and no hook. That reader lacks some
architectures, drops Llama 3's rotary scaling, and ignores how the tokenizer splits text. This module is imported along
with transformers, so it imports the rest of the package only once a GGUF file is named.
"""

import warnings
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING, Any

from hf_quant_plugin.checkpoint.gguf.names import split_name
from hf_quant_plugin.errors import FallbackWarning, UnsupportedError
from hf_quant_plugin.patches.wrapping import Original, has_moved, patch
from hf_quant_plugin.utils import process

if TYPE_CHECKING:
    from hf_quant_plugin.checkpoint.source import GgufSource

_NAME = "pretrained_model_name_or_path"
#: The arguments that say where in a repository a file is.
_PLACES = (_NAME, "gguf_file", "subfolder", "variant")


def named_source(args: tuple[Any, ...], kwargs: dict[str, Any], is_asked: bool = False) -> "GgufSource | None":
    """The GGUF file that the arguments of a `from_pretrained` name, or None if there is none for this package to read.

    `is_asked` says that the user passed an HfQuantConfig, and so wants an error instead of transformers' own reader.
    """
    name = args[0] if args else kwargs.get(_NAME)
    if not (kwargs.get("gguf_file") or split_name(name)):
        return None
    if not is_asked and (process.is_disabled() or process.moved_names or find_spec("gguf") is None):
        return None
    from hf_quant_plugin.checkpoint.source import CheckpointSource, GgufSource

    source = CheckpointSource.of(name or ".", **{key: value for key, value in kwargs.items() if key != "base_model"})
    assert isinstance(source, GgufSource)
    return source if is_asked or source.gguf.is_supported else None


def without_place(kwargs: dict[str, Any]) -> dict[str, Any]:
    """The keyword arguments of a `from_pretrained` that still apply once the file has been found."""
    return {key: value for key, value in kwargs.items() if key not in _PLACES}


def config_dict(original: Original, cls: type, source: "GgufSource", kwargs: dict[str, Any]) -> Any:
    """What `get_config_dict` returns for a GGUF file: its config, and the arguments that are left for the model."""
    config, unused = original(cls, str(source.gguf.folder), **without_place(kwargs))
    return config, unused | {key: kwargs[key] for key in kwargs.keys() & {"gguf_file", "variant"}}


def patch_auto_models(modeling_auto: ModuleType) -> None:
    """Patch the `from_pretrained` of the Auto classes for models, each of which has its own copy of that method."""
    for name, cls in list(vars(modeling_auto).items()):
        if name.startswith("AutoModel") and "from_pretrained" in vars(cls):
            patch(f"{modeling_auto.__name__}:{name}.from_pretrained", _auto_model)


def patch_auto_tokenizer(_: ModuleType) -> None:
    """Patch `AutoTokenizer.from_pretrained`."""
    target = "transformers.models.auto.tokenization_auto:AutoTokenizer.from_pretrained"
    if not has_moved(target):
        patch(target, _auto_tokenizer)


def patch_pipelines(pipelines: ModuleType) -> None:
    """Patch the two functions by which `pipeline` looks at a model's name before any Auto class does."""
    for name, wrapper in (("find_adapter_config_file", _find_adapter_config_file), ("get_task", _get_task)):
        if not has_moved(target := f"{pipelines.__name__}:{name}"):
            patch(target, wrapper)


def _find_adapter_config_file(original: Original, *args: Any, **kwargs: Any) -> Any:
    """Find no adapter in a GGUF file, whose name the original would take for a repository's."""
    return None if args and split_name(args[0]) else original(*args, **kwargs)


def _get_task(original: Original, model: str, token: str | None = None, **kwargs: Any) -> Any:
    """Give a GGUF file the task of generating text. The original asks the Hub for the task of a repository."""
    if (source := named_source((model,), {"token": token})) is None:
        return original(model, token, **kwargs)
    if source.gguf.metadata.get("pooling_type") or not getattr(source.config, "is_causal", True):
        raise UnsupportedError(f'{source.name} does not generate text. Name a task, such as "feature-extraction".')
    return "text-generation"


def _auto_model(original: Original, cls: Any, *args: Any, **kwargs: Any) -> Any:
    """Load a model whose name is that of a GGUF file, which the Auto class would take for a repository's.

    PEFT loads an adapter's base by such a name.
    """
    source = None if kwargs.get("gguf_file") else named_source(args, kwargs)
    if source is None or type(source.config) not in cls._model_mapping:
        return original(cls, *args, **kwargs)
    model_class = cls._model_mapping[type(source.config)]
    kwargs.pop("code_revision", None)
    return (model_class[0] if isinstance(model_class, tuple | list) else model_class).from_pretrained(*args, **kwargs)


def _auto_tokenizer(original: Original, cls: type, *args: Any, **kwargs: Any) -> Any:
    """Give a GGUF file the tokenizer that llama.cpp has for it."""
    if (source := named_source(args, kwargs)) is None:
        return original(cls, *args, **kwargs)
    own = {key: value for key, value in without_place(kwargs).items() if key not in ("config", "use_fast", "revision")}
    try:
        tokenizer = source.gguf.tokenizer(*args[1:], **own)
    except UnsupportedError as error:
        message = f"{error} The reader of transformers takes over, and may give other tokens than llama.cpp."
        warnings.warn(message, FallbackWarning, stacklevel=3)
        return original(cls, *args, **kwargs)
    if tokenizer is None:
        raise UnsupportedError(f"{source.name} has no tokenizer. Use that of the model that it was made from.")
    tokenizer.name_or_path = source.name
    return tokenizer
