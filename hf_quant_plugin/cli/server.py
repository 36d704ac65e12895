"""transformers' own server, with its model loaded by this plugin."""

from collections.abc import Callable
from typing import Any

import typer
from transformers.cli.serve import Serve
from transformers.cli.serving import model_manager

from hf_quant_plugin.cli.generators import kernel_report
from hf_quant_plugin.cli.output import say
from hf_quant_plugin.errors import HfQuantError, UnsupportedError

#: Before the server ran each model in a process of its own, its manager did the loading.
_LOADER = "ModelLoader" if hasattr(model_manager, "ModelLoader") else "ModelManager"
_StockLoader: Any = getattr(model_manager, _LOADER)


class PackedLoader(_StockLoader):
    """The server pickles it for the model's process, which imports the plugin by unpickling it."""

    load: Callable[..., Any]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("quantization"):
            raise HfQuantError("--quantization would quantize the checkpoint again; leave it out.")
        self.load = type(self).load  # pickling takes only the instance's attributes along
        super().__init__(*args, **kwargs)

    def _load_model(self, *_: Any, **__: Any) -> Any:
        model = self.load(dtype=self.dtype, device_map=self.device, attn_implementation=self.attn_implementation)
        say(kernel_report(model)[1])
        return model


def run(load: Callable[..., Any], arguments: list[str]) -> None:
    """`arguments` are those of `transformers serve`."""
    if not hasattr(_StockLoader, "_load_model"):
        raise UnsupportedError("This version of transformers has another server. Upgrade hf-quant-plugin.")
    app = typer.Typer(add_completion=False)
    app.command()(Serve)
    PackedLoader.load = staticmethod(load)
    setattr(model_manager, _LOADER, PackedLoader)
    try:
        typer.main.get_command(app).main(arguments, prog_name="transformers serve", standalone_mode=False)
    finally:
        setattr(model_manager, _LOADER, _StockLoader)
