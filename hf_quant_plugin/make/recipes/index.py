"""An index of a model's modules under every name that a recipe may use for them."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import nn

from hf_quant_plugin.errors import HfQuantError, RecipeError
from hf_quant_plugin.formats.targets import Matcher, class_names
from hf_quant_plugin.make.recipes.messages import suggest
from hf_quant_plugin.modeling.names import DiskNames
from hf_quant_plugin.nn.linear import is_conv1d


@dataclass(frozen=True)
class IndexedModule:
    """A module, with the names and the class names by which a recipe's entry can match it."""

    module: nn.Module
    #: The module's name in memory, followed by its name on disk if that differs.
    names: tuple[str, ...]
    classes: tuple[str, ...]


class ModuleIndex(dict[str, IndexedModule]):
    """A model's modules by their names in memory, against which a recipe's names and patterns are matched."""

    def __init__(self, model: nn.Module) -> None:
        disk = DiskNames(model)
        for name, module in model.named_modules(remove_duplicate=False):
            if name:
                names = (name, disk.of(name)) if module._parameters else (name,)
                classes = class_names(module)
                if is_conv1d(module):
                    classes += ("Linear",)
                self[name] = IndexedModule(module, tuple(dict.fromkeys(names)), classes)

    def select(self, entries: Iterable[str]) -> dict[str, list[str]]:
        """The modules that any of `entries` match, each with the entries that match it, in order of precedence."""
        try:
            matcher = Matcher(entries)
            found = ((name, list(matcher.matches(e.names, e.classes))) for name, e in self.items() if matcher.entries)
            return {name: matches for name, matches in found if matches}
        except HfQuantError as error:
            raise RecipeError(str(error)) from None

    def unmatched(self, entry: str, where: str) -> RecipeError:
        """The error for a target or a mapping entry that matches no module, with a hint on what was meant."""
        weighted = [name for name, found in self.items() if "weight" in found.module._parameters]
        leaves = dict.fromkeys(name.rpartition(".")[2] for name in weighted)
        if entry.startswith("re:"):
            hint = f"The model's layers are named like {weighted[len(weighted) // 2]!r}" if weighted else "It has none"
            hint += f", and end in {', '.join(list(leaves)[:14])}. Patterns are anchored at the start."
        elif entry in leaves:
            hint = f"A plain name must be complete; write 're:.*{entry}$'."
        else:
            hint = suggest(entry, ["Linear", *(weighted if "." in entry else [])[:2000]])[:300]
        return RecipeError(f"{where} {entry!r:.200} matches no layer of this model. {hint}")
