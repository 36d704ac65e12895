"""The arguments that several commands share, and the flags that come from the declared options."""

import inspect
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

import typer
from typer.core import TyperCommand

from hf_quant_plugin.make.options.declaration import Function, Option, options_in, signature_with
from hf_quant_plugin.make.options.pushing import PipelineOptions

#: The types of options that the command line parses as they are. Any other option is passed on as text.
_PARSED_TYPES = (bool, int, float, bool | None, int | None, float | None)
#: The flags whose one value may be a list with commas.
_TAKE_LISTS = ("--recipe", "--size", "--tasks")


class StrictCommand(TyperCommand):
    """A command that refuses an option which is given twice. The parser would silently keep the last value."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Parse the command's arguments, after making sure that only options which take a list are repeated."""
        *_, given = self.make_parser(ctx).parse_args(args=list(args))
        for option, count in Counter(given).items():
            if count > 1 and not option.multiple:
                name = " or ".join([option.opts[0], *option.secondary_opts])
                lists = " To give several values, separate them by commas." if name in _TAKE_LISTS else ""
                ctx.fail(f"{name} is given {count} times; give it once.{lists}")
        return super().parse_args(ctx, args)


def flag(help: str, *names: str, panel: str | None = None, metavar: str = " ", **more: Any) -> Any:
    """The typer declaration of a flag, which `--help` lists in the panel of this title, or else among the general ones.

    The default `metavar` is blank, because typer would show a switch as if it took a value of type bool.
    """
    return typer.Option(*names, help=help, rich_help_panel=panel, metavar=metavar, show_default=False, **more)


def argument(help: str, **more: Any) -> Any:
    """The typer declaration of a positional argument."""
    return typer.Argument(help=help, show_default=False, **more)


def _flag_of(option: Option, panel: str | None = None) -> Any:
    """The typer declaration of a declared option's flag."""
    return flag(option.off_help or option.help, *(option.flags or [option.flag]), panel=panel, metavar=option.metavar)


def _parameter_of(option: Option, panel: str | None) -> inspect.Parameter:
    """The parameter from which typer makes the flag of a declared option."""
    parsed_type = option.flag_type
    if parsed_type is None:
        parsed_type = option.annotation if option.annotation in _PARSED_TYPES else str | None
    return inspect.Parameter(
        option.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=False if option.off_help else option.default,
        annotation=Annotated[parsed_type, _flag_of(option, panel)],
    )


def takes_options(panels: Mapping[type, str | None]) -> Callable[[Function], Function]:
    """A decorator that gives a command the flags of these groups of options, each under its panel's title.

    The command gets the options' values in its `**options`. An option that is in two groups goes with the first.
    """
    options: dict[str, tuple[Option, str | None]] = {}
    for group, panel in panels.items():
        for name, option in options_in(group).items():
            if option.has_flag:
                options.setdefault(name, (option, panel))

    def decorate(command: Function) -> Any:
        def with_options(**values: Any) -> Any:
            for name, (option, _) in options.items():
                if option.off_help:
                    values[name] = not values[name]
            return command(**values)

        parameters = [_parameter_of(option, panel) for option, panel in options.values()]
        with_options.__signature__ = signature_with(command, parameters)  # type: ignore[attr-defined]
        with_options.__doc__ = command.__doc__
        return with_options

    return decorate


_DECLARED = options_in(PipelineOptions)

Checkpoint = Annotated[str, argument("A folder, a Hub id, or a GGUF file: FILE.gguf or OWNER/NAME:Q4_K_M.")]
Overwrite = Annotated[bool, flag("Replace an earlier result in the output. Your own files stay.", "--overwrite")]
Json = Annotated[bool, flag("Print the result as JSON.", "--json")]
Dtype = Annotated[
    Literal["auto", "float32", "bfloat16", "float16"],
    flag("float32, bfloat16 or float16. Default: auto.", "--dtype", metavar="DTYPE"),
]
SourceRevision = Annotated[str | None, flag(_DECLARED["model_revision"].help, metavar="REVISION")]
BaseModel = Annotated[
    str | None,
    flag("The model to run an adapter on, or to take a missing config or tokenizer from.", metavar="MODEL"),
]
Quiet = Annotated[bool, _flag_of(_DECLARED["progress"])]
Device = Annotated[str | None, _flag_of(_DECLARED["device"])]
TrustCode = Annotated[bool, _flag_of(_DECLARED["trust_remote_code"])]
TextColumn = Annotated[str | None, _flag_of(_DECLARED["text_column"])]
