"""Running transformers' own server on a model that this plugin loads."""

from collections.abc import Callable
from functools import partial
from typing import Any

import typer
from starlette.applications import Starlette
from transformers import PreTrainedModel
from transformers.cli.serve import Serve

from hf_quant_plugin.cli.generators import kernel_report
from hf_quant_plugin.cli.output import say
from hf_quant_plugin.cli.request_guard import MediaPolicy, RequestGuard
from hf_quant_plugin.patches.serving import ServerHooks, patched_server


def run(load: Callable[..., PreTrainedModel], policy: MediaPolicy, arguments: list[str]) -> None:
    """Run `transformers serve` with these arguments on the model that `load` returns, under a policy for media."""
    app = typer.Typer(add_completion=False)
    app.command()(Serve)
    with patched_server(ServerHooks(partial(_load_and_describe, load), partial(_guard_requests, policy))):
        typer.main.get_command(app).main(arguments, prog_name="transformers serve", standalone_mode=False)


def _load_and_describe(load: Callable[..., PreTrainedModel], **arguments: Any) -> PreTrainedModel:
    model = load(**arguments)
    say(kernel_report(model).text)
    return model


def _guard_requests(policy: MediaPolicy, app: Starlette) -> None:
    app.add_middleware(RequestGuard, policy=policy)
