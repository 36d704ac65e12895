"""Registering with transformers when it gets imported, so that importing this package costs nothing."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

#: Each module of another library, and the function of `patches` to call once it has been imported.
_TRIGGERS = {
    "transformers.modeling_utils": "register",
    "peft.utils.transformers_weight_conversion": "register_with_peft",
}


def is_disabled() -> bool:
    """Whether `HF_QUANT_DISABLE` leaves every checkpoint to transformers, unless an HfQuantConfig is passed."""
    return os.environ.get("HF_QUANT_DISABLE", "").lower() not in ("", "0", "false", "no")


def push_model(model: Any, *args: Any, **kwargs: Any) -> Any:
    """The one call from a packed model up to `hub`."""
    return import_module("hf_quant_plugin.hub.publish").push_model(model, *args, **kwargs)


def _register(trigger: str) -> None:
    # This module imports nothing else of ours, so it is safe while one of our modules is importing transformers.
    getattr(import_module("hf_quant_plugin.patches"), _TRIGGERS[trigger])(sys.modules[trigger])


class _ThenRegister(Loader):
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _register(module.__name__)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


class _Finder(MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _TRIGGERS:
            return None
        for finder in sys.meta_path:
            if not isinstance(finder, _Finder) and (spec := finder.find_spec(name, path, target)) is not None:
                spec.loader = _ThenRegister(spec.loader)
                return spec
        return None


def register_when_imported() -> None:
    sys.meta_path.insert(0, _Finder())
    for trigger in _TRIGGERS.keys() & sys.modules.keys():
        _register(trigger)
