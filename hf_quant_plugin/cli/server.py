"""Running transformers' own server on a model that this plugin loads."""

from collections.abc import Callable
from functools import partial
from typing import Any

import typer
from starlette.applications import Starlette
from transformers import PreTrainedModel
from transformers.cli.serve import Serve

from hf_quant_plugin.cli.arguments import StrictCommand
from hf_quant_plugin.cli.batching import let_requests_set_sampling
from hf_quant_plugin.cli.generators import kernel_report
from hf_quant_plugin.cli.output import say
from hf_quant_plugin.cli.request_guard import MediaPolicy, RequestGuard
from hf_quant_plugin.errors import HfQuantError
from hf_quant_plugin.patches.serving import ServerHooks, patched_server


class Server:
    """`transformers serve` with its command line parsed, so that mistakes in it show before the model is loaded."""

    def __init__(self, arguments: list[str]) -> None:
        app = typer.Typer(add_completion=False)
        app.command(cls=StrictCommand)(Serve)
        self._command = typer.main.get_command(app)
        self._context = self._command.make_context("transformers serve", list(arguments))
        #: The values of the server's parameters, by their names in Python.
        self.settings: dict[str, Any] = self._context.params
        if any(word.startswith("--model-timeout") for word in arguments):
            raise HfQuantError("--model-timeout has no effect, since the one model stays loaded; leave it out.")
        for name, value in self.settings.items():
            if name.startswith("cb_") and value is not None and not self.settings["continuous_batching"]:
                raise HfQuantError(f"--{name.replace('_', '-')} needs --continuous-batching.")

    def run(self, load: Callable[..., PreTrainedModel], policy: MediaPolicy, name: str) -> None:
        """Serve the model that `load` returns under this name and this policy for media, until the process stops."""
        aliases = {name: self.settings["force_model"]}
        load = partial(_load_and_describe, load, self.settings["continuous_batching"])
        hooks = ServerHooks(load, partial(_guard_requests, policy, aliases))
        with patched_server(hooks), self._context:
            self._command.invoke(self._context)


def _load_and_describe(load: Callable[..., PreTrainedModel], is_batching: bool, **arguments: Any) -> PreTrainedModel:
    model = load(**arguments)
    if is_batching:
        let_requests_set_sampling(model)
    say(kernel_report(model).text)
    return model


def _guard_requests(policy: MediaPolicy, aliases: dict[str, str], app: Starlette) -> None:
    app.add_middleware(RequestGuard, policy=policy, aliases=aliases)
