"""How an option is declared, and how the declarations become a function's signature and documentation.

A group of options is a TypedDict whose every key is `Annotated[TYPE, Option(...)]`. A function takes the group as
`**options: Unpack[Group]`, which is what type checkers read.
"""

import difflib
import inspect
import textwrap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, ForwardRef, TypeVar, get_args

from hf_quant_plugin.errors import HfQuantError

Function = TypeVar("Function", bound=Callable[..., Any])


class UnknownOptionError(HfQuantError, TypeError):
    """A call names an option that does not exist. Python raises TypeError for that, so this error is one too."""


@dataclass(frozen=True)
class Option:
    """The declaration of one option, apart from its name and type, which are those of its key in the group."""

    #: The text that both `hf-quant --help` and Python's `help()` show.
    help: str
    #: Further text that only Python's `help()` shows.
    details: str = ""
    default: Any = None
    #: A function that refuses a bad value, and returns a good one in the form that the code uses.
    check: Callable[["Option", Any], Any] | None = None
    #: The flags on the command line. The default is `--the-name`, and an empty tuple leaves the option to Python.
    flags: tuple[str, ...] | None = None
    #: The placeholder for the flag's value in `--help`. A switch has none.
    metavar: str = " "
    #: The type that the command line parses. The default is the option's own type if that is a number or a bool,
    #: and otherwise text.
    flag_type: Any = None
    #: For a switch that turns the option off, such as `--quiet`, the text that `--help` shows in place of `help`.
    off_help: str | None = None
    #: `options_in` fills in the name and the type.
    name: str = ""
    annotation: Any = None

    @property
    def flag(self) -> str:
        """The first flag of the option, such as `--size`, or `--fold/--no-fold` for a pair of switches."""
        return self.flags[0] if self.flags else "--" + self.name.replace("_", "-")

    @property
    def has_flag(self) -> bool:
        """Whether the command line takes the option."""
        return self.flags != ()

    @property
    def label(self) -> str:
        """The option's two spellings for an error message, such as `--text-column (text_column)`."""
        return f"{self.flag.partition('/')[0]} ({self.name})"

    def checked(self, value: Any) -> Any:
        """The value in the form that the code uses. A bad value raises HfQuantError."""
        if self.check is None or (value is None and self.default is None):
            return value
        return self.check(self, value)

    def words(self, value: Any) -> list[str]:
        """The words of a command line that give the option this value. The default needs none."""
        if not self.has_flag or value in (None, "", self.default):
            return []
        if self.metavar.isspace():
            switches = self.flag.split("/")
            return [switches[0] if value else switches[-1]]
        return [self.flag, str(value)]


@cache
def options_in(group: type) -> Mapping[str, Option]:
    """The options that a group declares or inherits, by name."""
    options = {}
    for name, annotated in group.__annotations__.items():
        annotation, option = get_args(annotated)
        if isinstance(annotation, ForwardRef):
            annotation = annotation.__forward_arg__
        options[name] = replace(option, name=name, annotation=annotation)
    return options


def part_of(group: type, given: Mapping[str, Any]) -> dict[str, Any]:
    """The items of `given` that are options of the group."""
    return {name: value for name, value in given.items() if name in options_in(group)}


def checked_values(group: type, given: Mapping[str, Any]) -> dict[str, Any]:
    """A checked value for every option of the group: the given one, or else the default."""
    options = options_in(group)
    refuse_unknown(given, options)
    return {name: option.checked(given.get(name, option.default)) for name, option in options.items()}


def refuse_unknown(given: Iterable[str], known: Iterable[str]) -> None:
    """Raise UnknownOptionError if a given name is not known. The message suggests the nearest known name."""
    known = list(known)
    for name in given:
        if name not in known:
            nearest = difflib.get_close_matches(name, known, n=1)
            remedy = f"Did you mean {nearest[0]!r}?" if nearest else f"The options are {', '.join(known)}."
            raise UnknownOptionError(f"There is no option {name!r}. {remedy}")


def signature_with(function: Callable[..., Any], parameters: Iterable[inspect.Parameter]) -> inspect.Signature:
    """The signature of a function, with these parameters in place of its `**options`."""
    signature = inspect.signature(function)
    own = [parameter for parameter in signature.parameters.values() if parameter.kind is not parameter.VAR_KEYWORD]
    return signature.replace(parameters=[*own, *parameters])


def keyword_parameters(group: type) -> list[inspect.Parameter]:
    """A keyword-only parameter for each option of the group."""
    return [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option.default, annotation=option.annotation)
        for name, option in options_in(group).items()
    ]


def shows_options(group: type) -> Callable[[Function], Function]:
    """A decorator that lists the group's options in a function's signature and docstring.

    The docstring must end with its `Args:` section, to which the options are added.
    """

    def decorate(function: Function) -> Function:
        lines = [inspect.getdoc(function) or ""]
        for name, option in options_in(group).items():
            text = f"{name}: {option.help} {option.details}"
            lines += textwrap.wrap(text, 116, initial_indent=" " * 4, subsequent_indent=" " * 8)
        function.__doc__ = "\n".join(lines)
        function.__signature__ = signature_with(function, keyword_parameters(group))  # type: ignore[attr-defined]
        return function

    return decorate
