"""transformers' own server, with its model loaded by this plugin."""

from collections.abc import Callable
from typing import Any

import typer
from transformers.cli.serve import Serve
from transformers.cli.serving import model_manager, server

from hf_quant_plugin.cli.generators import kernel_report
from hf_quant_plugin.cli.output import say
from hf_quant_plugin.cli.request_guard import MediaPolicy, RequestGuard
from hf_quant_plugin.errors import HfQuantError, UnsupportedError

#: Before the server ran each model in a process of its own, its manager did the loading.
_LOADER = "ModelLoader" if hasattr(model_manager, "ModelLoader") else "ModelManager"
_StockLoader: Any = getattr(model_manager, _LOADER)
_build_stock_server = server.build_server


class PackedLoader(_StockLoader):
    """Loads the server's model packed. The server pickles it for each process that it starts."""

    load: Callable[..., Any]
    policy: MediaPolicy

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("quantization"):
            raise HfQuantError("--quantization would quantize the checkpoint again; leave it out.")
        # Pickling takes only the instance's attributes along.
        self.load, self.policy = type(self).load, type(self).policy
        super().__init__(*args, **kwargs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Guard the requests of a new process too: with `--api-server-count`, each builds a server of its own."""
        self.__dict__.update(state)
        _guard_requests(self.policy)

    def _load_model(self, *_: Any, **__: Any) -> Any:
        model = self.load(dtype=self.dtype, device_map=self.device, attn_implementation=self.attn_implementation)
        say(kernel_report(model)[1])
        return model


def _guard_requests(policy: MediaPolicy) -> None:
    def build_server(*args: Any, **kwargs: Any) -> Any:
        app = _build_stock_server(*args, **kwargs)
        app.add_middleware(RequestGuard, policy=policy)
        return app

    server.build_server = build_server


def run(load: Callable[..., Any], policy: MediaPolicy, arguments: list[str]) -> None:
    """Run `transformers serve` with these `arguments`, on the model that `load` returns."""
    if not hasattr(_StockLoader, "_load_model"):
        raise UnsupportedError("This version of transformers has another server. Upgrade hf-quant-plugin.")
    app = typer.Typer(add_completion=False)
    app.command()(Serve)
    PackedLoader.load = staticmethod(load)
    PackedLoader.policy = policy
    _guard_requests(policy)
    setattr(model_manager, _LOADER, PackedLoader)
    try:
        typer.main.get_command(app).main(arguments, prog_name="transformers serve", standalone_mode=False)
    finally:
        setattr(model_manager, _LOADER, _StockLoader)
        server.build_server = _build_stock_server
