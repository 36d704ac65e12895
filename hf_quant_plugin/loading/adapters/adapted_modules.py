"""Finding the modules of a base model that an adapter's tensors belong to, under whatever names it was trained.

An adapter uses the names of the class that it was trained with. That may be the base's class, the model without its
head, one part of a composite model such as the text model, or any of these in an earlier release of transformers.
"""

import re
from collections.abc import Callable, Collection
from functools import partial

from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping

from hf_quant_plugin.modeling.names import MemoryNames
from hf_quant_plugin.nn.experts import SplitExperts

#: A function from an adapter's name of a module to the base's name of it, or to None if the base has no such module.
_Finder = Callable[[str], str | None]
_BLOCK_INDEX = re.compile(r"(?<![^.])\d+(?=\.)")


class _BaseNames:
    """A lookup of the modules of a base model, whose experts are split, by the names that an adapter may use."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.modules = dict(model.named_modules(remove_duplicate=False))
        # The renamings of transformers are written for tensors.
        tensors = {f"{name}.weight" for name in self.modules}
        for name, module in self.modules.items():
            if isinstance(module, SplitExperts):
                tensors.update(f"{name}.{fused}" for fused in module.layout)
        self._names = MemoryNames(get_model_conversion_mapping(model), tensors, model.base_model_prefix)

    def find(self, path: str) -> str | None:
        """Return the module that `from_pretrained` would load a checkpoint's module of this name into."""
        if path in self.modules:
            return path
        if (tensor := self._names.of(f"{path}.weight", convert=False)[0]) is not None:
            return tensor.removesuffix(".weight")
        expert = self._names.of_expert(path)
        return expert[1] if expert is not None and expert[1] in self.modules else None

    def find_in_part(self, part: str, prefix: str, path: str) -> str | None:
        """Return the module for an adapter whose class holds the base's submodel `part` under `prefix`."""
        return self.find(f"{part}.{path.removeprefix(prefix)}" if path.startswith(prefix) else path)

    def is_experts(self, name: str) -> bool:
        """Whether this is a module of experts, or a layer of one expert."""
        parts = name.split(".")
        return any(isinstance(self.modules[".".join(parts[:end])], SplitExperts) for end in range(len(parts) + 1))


def find_adapted_modules(
    model: PreTrainedModel, paths: Collection[str], class_name: str | None, is_causal: bool
) -> dict[str, str]:
    """Return the base's name for each of an adapter's module names, `paths`. Raises ValueError if one has none.

    `class_name` and `is_causal` are what the adapter's config says of the model that it was trained on. The result
    also has the same modules of all other blocks, so that the caller can notice a base with more blocks.
    """
    base = _BaseNames(model)
    find = _choose_finder(model, base, paths, class_name, is_causal)
    found = {path: name for path in paths if (name := find(path)) is not None}
    # Experts may have been packed in some blocks and fused in others, so their names need not repeat.
    repeated = {_BLOCK_INDEX.sub("*", path, 1): name for path, name in found.items() if not base.is_experts(name)}
    for template, name in repeated.items():
        if (index := _BLOCK_INDEX.search(name)) is None:
            continue
        for block in base.modules[name[: index.start()].rstrip(".")]._modules:
            path = template.replace("*", block, 1)
            if (sibling := find(path)) is not None:
                found[path] = sibling
    order = {name: place for place, name in enumerate(base.modules)}
    return dict(sorted(found.items(), key=lambda pair: order[pair[1]]))


def _choose_finder(
    model: PreTrainedModel, base: _BaseNames, paths: Collection[str], class_name: str | None, is_causal: bool
) -> _Finder:
    """The function that maps all of an adapter's module names to the base's, or to those of one part of the base.

    This raises ValueError if no part has all the modules, or if the adapter's config does not decide between several.
    """
    unknown = [path for path in paths if base.find(path) is None]
    if not unknown:
        return base.find
    # For each way of placing all the modules, this holds the innermost submodel that gives it.
    fitting: dict[tuple[str | None, ...], tuple[PreTrainedModel, _Finder]] = {}
    for name, part in base.modules.items():
        if name and isinstance(part, PreTrainedModel):
            for prefix in ("", f"{part.base_model_prefix}.", "model."):
                find = partial(base.find_in_part, name, prefix)
                if all(find(path) is not None for path in paths):
                    fitting[tuple(map(find, paths))] = part, find
    if not fitting:
        raise ValueError(f"{type(model).__name__} has no module {unknown[0]}")
    choices = list(fitting.values())
    if len(choices) > 1 and (is_causal or (class_name or "").endswith("ForCausalLM")):
        choices = [(part, find) for part, find in choices if part is model.get_decoder()]
    elif len(choices) > 1:
        choices = [(part, find) for part, find in choices if type(part).__name__ == class_name]
    if len(choices) != 1:
        raise ValueError(f"{unknown[0]} may belong to more than one part of {type(model).__name__}")
    return choices[0][1]
