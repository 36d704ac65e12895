"""The patches that make `transformers serve` load its model through this package, and guard its requests.

The server has no hook for either job: it builds its own loader and its own web app. Unlike the other patches, these
last only while the server runs.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from starlette.applications import Starlette
from transformers import PreTrainedModel
from transformers.cli.serving import model_manager, server

from hf_quant_plugin.errors import HfQuantError, UnsupportedError

#: The name of the class that loads the model. In transformers 5.21, the server's manager does that itself.
_LOADER_NAME = "ModelLoader" if hasattr(model_manager, "ModelLoader") else "ModelManager"
_StockLoader: Any = getattr(model_manager, _LOADER_NAME)
_build_stock_server = server.build_server


@dataclass(frozen=True)
class ServerHooks:
    """The functions that the patched server calls. Both must pickle, since the server starts further processes."""

    #: A function that returns the model, given the server's `dtype`, `device_map` and `attn_implementation`.
    load_model: Callable[..., PreTrainedModel]
    #: A function that gets each web app that the server builds, before the app takes any request.
    prepare_app: Callable[[Starlette], None]


class PackedLoader(_StockLoader):
    """The server's model loader, with the loading handed to ServerHooks. The server pickles it for each process."""

    hooks: ServerHooks

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("quantization"):
            raise HfQuantError("--quantization would quantize the checkpoint again; leave it out.")
        # Pickling takes only the instance's attributes along, and not those of the class.
        self.hooks = type(self).hooks
        super().__init__(*args, **kwargs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore the loader in a new process, and patch that process too.

        With `--api-server-count`, each process builds a web app of its own.
        """
        self.__dict__.update(state)
        _patch_build_server(self.hooks)

    def _load_model(self, *_: Any, **__: Any) -> PreTrainedModel:
        return self.hooks.load_model(
            dtype=self.dtype, device_map=self.device, attn_implementation=self.attn_implementation
        )


def _patch_build_server(hooks: ServerHooks) -> None:
    def build_server(*args: Any, **kwargs: Any) -> Starlette:
        app = _build_stock_server(*args, **kwargs)
        hooks.prepare_app(app)
        return app

    server.build_server = build_server


@contextmanager
def patched_server(hooks: ServerHooks) -> Iterator[None]:
    """A context within which `transformers serve` calls these hooks."""
    if not hasattr(_StockLoader, "_load_model"):
        raise UnsupportedError("This version of transformers has another server. Upgrade hf-quant-plugin.")
    PackedLoader.hooks = hooks
    _patch_build_server(hooks)
    setattr(model_manager, _LOADER_NAME, PackedLoader)
    try:
        yield
    finally:
        setattr(model_manager, _LOADER_NAME, _StockLoader)
        server.build_server = _build_stock_server
