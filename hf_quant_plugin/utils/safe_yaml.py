"""Parsing untrusted YAML or JSON, such as a recipe, into plain data.

Nothing in the text is executed, and the size of the data is bounded before it is built.
"""

import io
import itertools
import json
import re
from pathlib import Path
from typing import Any, NoReturn

import yaml

from hf_quant_plugin.errors import RecipeError
from hf_quant_plugin.utils.encoding import decoded

MAX_BYTES = 64 * 2**20
MAX_DEPTH = 32
#: The most values that a document may have once every alias is expanded.
MAX_VALUES = 500_000
#: A qconfig repeats some twenty options for every layer, and JSON is quick to read.
MAX_JSON_VALUES = 2_000_000

_SYNTAX_REMEDIES = {
    "\t": "Indent with spaces, not tabs.",
    "\xa0": "Replace the no-break space by an ordinary one.",
    "```": "Remove the Markdown fence.",
    "//": "JSON has no comments; remove them.",
}
_FRONT_MATTER_FENCE = re.compile(r"^(?:---|\+\+\+)[ \r]*$", re.MULTILINE)
_Base: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class _Loader(_Base):
    """A safe YAML loader that also reads the enums and tuples which llm-compressor dumps."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Build a mapping, and refuse one that has a key twice."""
        # YAML would keep the last of two equal keys, and so silently drop a modifier or a group.
        if isinstance(node, yaml.MappingNode):
            _unique([(key.value, None) for key, _ in node.value if isinstance(key.value, str) and key.value != "<<"])
        return super().construct_mapping(node, deep)


def _refuse_tag(_: _Loader, node: yaml.Node) -> NoReturn:
    raise RecipeError(f"The YAML tag {node.tag!r} on line {node.start_mark.line + 1} is not allowed; use plain data.")


def _enum_value(loader: _Loader, _: str, node: yaml.Node) -> str:
    """The value of an enum that was dumped as `!!python/object/apply:module.Enum [value]`.

    The enum's class is never looked up.
    """
    if not isinstance(node, yaml.SequenceNode) or len(node.value) != 1:
        _refuse_tag(loader, node)
    return loader.construct_scalar(node.value[0])


def _enum_name(loader: _Loader, node: yaml.Node) -> str:
    """The value of an enum that was dumped as `getattr [!!python/name:module.Enum, NAME]`.

    Some releases of Python 3.11 dump enums in that form.
    """
    parts = node.value if isinstance(node, yaml.SequenceNode) else []
    if len(parts) != 2 or not parts[0].tag.startswith(tuple(f"{_PYTHON}name:{name}." for name in _ENUM_PACKAGES)):
        _refuse_tag(loader, node)
    name = loader.construct_scalar(parts[1]).lower()
    return name.replace("_", "-") if parts[0].tag.endswith("CompressionFormat") else name


_PYTHON = "tag:yaml.org,2002:python/"
_ENUM_PACKAGES = ("compressed_tensors", "llmcompressor", "sparseml")
for _package in _ENUM_PACKAGES:
    _Loader.add_multi_constructor(f"{_PYTHON}object/apply:{_package}.", _enum_value)
_Loader.add_constructor(_PYTHON + "object/apply:builtins.getattr", _enum_name)
_Loader.add_constructor(_PYTHON + "tuple", lambda loader, node: loader.construct_sequence(node, deep=True))
_Loader.add_constructor(
    _PYTHON + "object/apply:torch.device", lambda loader, node: ":".join(map(str, loader.construct_sequence(node)))
)
for _tag in (None, *(f"tag:yaml.org,2002:{name}" for name in ("binary", "set", "omap", "pairs"))):
    _Loader.add_constructor(_tag, _refuse_tag)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", _Loader.construct_scalar)


def read_file(path: Path) -> str:
    """The text of a recipe file. Of a Markdown recipe card, only the front matter is returned."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise RecipeError(f"Cannot read the recipe {path}: {error.strerror}. Check the path.") from None
    _check_size(len(raw))
    if (match := decoded(raw)) is None:
        raise RecipeError(f"The recipe {path} is not text; save it as UTF-8.")
    text = str(match)
    # A recipe card is Markdown, with the recipe as its front matter.
    parts = _FRONT_MATTER_FENCE.split(text, maxsplit=2) if path.suffix == ".md" else []
    return parts[1] if len(parts) == 3 else text


def parse(text: str) -> Any:
    """The dicts, lists and scalars that a JSON or YAML text holds."""
    _check_size(len(text))
    text = text.lstrip("\ufeff")
    as_json: Exception | None = None
    if text.lstrip().startswith("{"):
        # Each value has at most a comma and a bracket of its own, so this refuses before anything is built.
        if sum(map(text.count, ",[{")) > 2 * MAX_JSON_VALUES:
            raise _too_many(MAX_JSON_VALUES)
        try:
            return check_extent(json.loads(text, object_pairs_hook=_unique), MAX_JSON_VALUES)
        except RecursionError:
            raise _too_deep() from None
        except RecipeError:
            raise
        except ValueError as error:
            as_json = error  # YAML's flow style also begins with a brace.
    try:
        _check_events(text)
        return yaml.load(text, _Loader)
    except RecipeError:
        raise
    except (
        yaml.YAMLError,
        ValueError,
        KeyError,
        IndexError,
    ) as error:  # A bad tag, such as `!!int x`, raises the last three.
        raise _syntax_error(text, as_json or error) from None


def _syntax_error(text: str, error: Exception) -> RecipeError:
    """The error to raise for a recipe that does not parse.

    Its message quotes two lines, since the cause is often invisible, and YAML may notice it a line late.
    """
    message = f"The recipe is neither valid YAML nor JSON: {' '.join(str(error).split())}."
    mark = getattr(error, "problem_mark", None)
    if number := (mark.line + 1 if mark else getattr(error, "lineno", 0)):
        shown = "".join(itertools.islice(io.StringIO(text, newline=None), max(number - 2, 0), number))
        message += f" It stops at the end of {shown[-200:]!r}."
        message += "".join(f" {remedy}" for sign, remedy in _SYNTAX_REMEDIES.items() if sign in shown)
    return RecipeError(message)


def check_extent(data: Any, max_values: int) -> Any:
    """Return `data` unchanged, or raise RecipeError if it nests too deeply or has more than `max_values` values."""
    level, count = [data], 0
    for _ in range(MAX_DEPTH + 1):
        containers = [item for item in level if isinstance(item, dict | list | tuple)]
        count += sum(map(len, containers))
        if count > max_values:
            raise _too_many(max_values)
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
        if not level:
            return data
    raise _too_deep()


def _check_events(text: str) -> None:
    """Refuse a YAML document that would be too large or too deep with its aliases expanded, without building it."""
    anchors: dict[str | None, tuple[int, int]] = {}  # For each anchor: its count of values, and its height.
    opened: list[list[Any]] = []  # For each open collection: its anchor, the count at its start, its greatest depth.
    count = 0
    for event in yaml.parse(text, _Loader):
        depth = len(opened)
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append([event.anchor, count, depth + 1])
            count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start, depth = opened.pop()
            anchors[anchor] = (count - start, depth - len(opened))
        elif isinstance(event, yaml.AliasEvent):
            if any(event.anchor == anchor for anchor, _, _ in opened):
                raise RecipeError(f"The alias *{event.anchor} contains itself; write the value out.")
            values, height = anchors.get(event.anchor, (1, 0))
            count, depth = count + values, depth + height
        elif isinstance(event, yaml.ScalarEvent):
            # A long string counts as several values, or aliases of it could expand without bound.
            anchors[event.anchor] = (1 + len(event.value) // 256, 0)
            count += anchors[event.anchor][0]
        if opened:
            opened[-1][2] = max(opened[-1][2], depth)
        if depth > MAX_DEPTH:
            raise _too_deep()
        if count > MAX_VALUES:
            raise _too_many(MAX_VALUES)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A dict of the pairs. A key that occurs twice raises RecipeError."""
    data: dict[str, Any] = {}
    for key, value in pairs:
        if key in data:
            raise RecipeError(f"The key {key!r} appears twice in one mapping; merge the two, or use two stages.")
        data[key] = value
    return data


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise RecipeError(f"The recipe is larger than {MAX_BYTES >> 20} MiB; use patterns instead of long lists.")


def _too_deep() -> RecipeError:
    return RecipeError(f"The recipe nests deeper than {MAX_DEPTH} levels; check that it is a recipe.")


def _too_many(limit: int) -> RecipeError:
    return RecipeError(f"The recipe expands to more than {limit:,} values; use fewer aliases, or patterns.")
