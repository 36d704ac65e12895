"""Quantize transformers models, load them packed, and run them on fast kernels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from wrapt import register_post_import_hook

from hf_quant_plugin._version import __version__ as __version__
from hf_quant_plugin.errors import (
    CheckpointError,
    DataError,
    FallbackWarning,
    HfQuantError,
    RecipeError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from hf_quant_plugin.loading.auto import load
    from hf_quant_plugin.loading.config import HfQuantConfig
    from hf_quant_plugin.make.evaluation.comparison import evaluate
    from hf_quant_plugin.make.oneshot.in_memory import quantize
    from hf_quant_plugin.make.workflows.publish import quantize_and_push

__all__ = [
    "CheckpointError",
    "DataError",
    "FallbackWarning",
    "HfQuantConfig",
    "HfQuantError",
    "RecipeError",
    "UnsupportedError",
    "evaluate",
    "load",
    "quantize",
    "quantize_and_push",
]

#: The modules of the public names that need torch. Each is imported when its name is first used.
_HOMES = {
    "HfQuantConfig": "loading.config",
    "evaluate": "make.evaluation.comparison",
    "load": "loading.auto",
    "quantize": "make.oneshot.in_memory",
    "quantize_and_push": "make.workflows.publish",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


# transformers has no entry point for quantizers. Waiting for its import keeps the import of this package cheap.
register_post_import_hook("hf_quant_plugin.patches.transformers:patch_transformers", "transformers.modeling_utils")
register_post_import_hook("hf_quant_plugin.patches.training:patch_data_parallel", "transformers.modeling_utils")
register_post_import_hook("hf_quant_plugin.patches.training:patch_trainer", "transformers.trainer")
register_post_import_hook("hf_quant_plugin.patches.transformers:patch_configs", "transformers.configuration_utils")
register_post_import_hook("hf_quant_plugin.patches.gguf:patch_auto_models", "transformers.models.auto.modeling_auto")
register_post_import_hook(
    "hf_quant_plugin.patches.gguf:patch_auto_tokenizer", "transformers.models.auto.tokenization_auto"
)
register_post_import_hook("hf_quant_plugin.patches.gguf:patch_pipelines", "transformers.pipelines")
register_post_import_hook("hf_quant_plugin.patches.peft:patch_peft", "peft")
