"""The `hf-quant` command. Commands import torch when they run, so that `--help` and usage errors are instant."""

import os
import sys
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Annotated

import typer

from hf_quant_plugin._version import __version__
from hf_quant_plugin.cli import checkpoints, evaluating, generation, publishing
from hf_quant_plugin.cli.arguments import StrictCommand, flag
from hf_quant_plugin.cli.output import one_line, say

app = typer.Typer(add_completion=False, context_settings={"help_option_names": ["-h", "--help"]})
_command = partial(app.command, cls=StrictCommand)
_command("quantize")(publishing.quantize)
_command("generate")(generation.generate)
_command("chat")(generation.chat)
_command("serve", context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(generation.serve)
_command("inspect")(checkpoints.inspect)
_command("eval")(evaluating.evaluate)
_command("convert")(checkpoints.convert)
_command("push")(publishing.push)

#: The exit status after Ctrl-C.
INTERRUPTED = 130


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"hf-quant {__version__}")
        raise typer.Exit


@app.callback(epilog="To start: hf-quant quantize HuggingFaceTB/SmolLM2-135M-Instruct --output smol-W4A16")
def _root(
    version: Annotated[bool, flag("Print the version.", "--version", callback=_show_version)] = False,
) -> None:
    """Quantize transformers models, run them packed, and publish them."""


def main(arguments: Sequence[str] | None = None, prog: str = "hf-quant") -> int:
    """Run a command, and return its exit status: 1 after an error, 2 for bad usage, 130 after Ctrl-C."""
    arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if sys.platform == "linux" and "torch" not in sys.modules:
        # torch then takes large tensors as huge pages, which more than halves the cost of touching a fresh one.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: say(f"warning: {one_line(message)}")
        try:
            status = typer.main.get_command(app).main(arguments, prog_name=prog, standalone_mode=False) or 0
        except (KeyboardInterrupt, typer.Abort):
            status = INTERRUPTED
        except Exception as error:
            if os.environ.get("HF_QUANT_DEBUG"):
                raise
            return _show_error(error, prog)
    if status == INTERRUPTED:
        say("Interrupted.")
    return status


def _show_error(error: Exception, prog: str) -> int:
    """Print an error as one line, and return the exit status for it."""
    # Depending on its version typer raises click's errors or its own, which have no public base class in common.
    if hasattr(error, "format_message"):
        command = getattr(getattr(error, "ctx", None), "command_path", prog)
        say(f"error: {one_line(error.format_message())} See `{command} --help`.")
        return 2
    # transformers and the Hub client report bad input as OSError and ValueError, as we do.
    if isinstance(error, OSError | ValueError | ImportError):
        say(f"error: {one_line(error)}")
    else:
        say(f"error: {type(error).__name__}: {one_line(error)} (HF_QUANT_DEBUG=1 shows the traceback.)")
    return 1
