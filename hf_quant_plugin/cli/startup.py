"""Importing torch and transformers in less time, which is most of the wait for a command's first token.

These measures change the whole process, so only a command that owns its process takes them.
"""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any

from wrapt import register_post_import_hook


def _list_models_once(import_utils: Any) -> None:
    """Let transformers remember what it has read of its models' files, for which its own cache is too small."""
    reader: Any = getattr(import_utils, "create_import_structure_from_path", None)
    if hasattr(reader, "cache_info"):
        import_utils.create_import_structure_from_path = cache(reader.__wrapped__)


@contextmanager
def _without_scipy() -> Iterator[None]:
    """A context in which transformers finds no SciPy, which it would import for the losses of object detectors."""
    is_available: Any = getattr(import_module("transformers.utils"), "is_scipy_available", None)
    if "scipy" in sys.modules or not hasattr(is_available, "cache_clear"):
        yield
        return
    sys.modules["scipy"] = None  # type: ignore[assignment]
    is_available.cache_clear()
    try:
        yield
    finally:
        del sys.modules["scipy"]
        is_available.cache_clear()


def import_for_generating() -> None:
    """Import what a model that writes text needs, unless the process has already imported torch."""
    if "torch" in sys.modules or not gc.isenabled():
        return
    register_post_import_hook(_list_models_once, "transformers.utils.import_utils")
    # The imports make a million objects that live as long as the process, and each collection would visit them all.
    gc.disable()
    try:
        import_module("torch")
        with _without_scipy():
            import_module("transformers.loss.loss_utils")
        import_module("hf_quant_plugin.cli.generators")
    finally:
        gc.freeze()
        gc.enable()
        # Triton reports a leak at length if its objects are not collected when the process ends.
        atexit.register(gc.unfreeze)
