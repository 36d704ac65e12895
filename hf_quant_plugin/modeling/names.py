"""The names that modules and tensors have in a checkpoint, where transformers renames or fuses them on loading."""

from collections.abc import Collection, Iterable, Sequence

from torch import nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, WeightConverter, WeightRenaming

from hf_quant_plugin.modeling.expert_names import FUSED_PROJECTIONS, parse_split_tensor

#: The name of the layer into which vLLM fuses each of these projections.
_SERVER_NAMES = {
    "q_proj": "qkv_proj",
    "k_proj": "qkv_proj",
    "v_proj": "qkv_proj",
    "gate_proj": "gate_up_proj",
    "up_proj": "gate_up_proj",
}


def _rename(key: str, renamings: Sequence[WeightRenaming]) -> str:
    for renaming in renamings:
        key = renaming.rename_source_key(key)[0]
    return key


def _is_per_expert(converter: WeightConverter) -> bool:
    """Whether a weight converter of transformers only stacks one Linear per expert into a fused Parameter."""
    sources, targets = converter._original_source_patterns, converter._original_target_patterns
    projections = FUSED_PROJECTIONS.get(targets[0].rstrip("$").rpartition(".")[2], ())
    return len(targets) == 1 and len(sources) == len(projections) and all("*" in source for source in sources)


def with_server_names(names: Iterable[str]) -> list[str]:
    """The given layers' names, followed by those of the layers that vLLM fuses them into.

    Configs that were written for vLLM may target the fused names.
    """
    parts = [name.rpartition(".") for name in names]
    fused = [f"{parent}.{_SERVER_NAMES[leaf]}" for parent, _, leaf in parts if leaf in _SERVER_NAMES]
    return [*map("".join, parts), *fused]


def saved_conversions(model: PreTrainedModel) -> list[WeightRenaming | WeightConverter]:
    """The conversions that `save_pretrained` undoes: those used at loading, or else the architecture's."""
    used = getattr(model, "_weight_conversions", None)
    if used is not None:
        return list(used)
    return [c for c in get_model_conversion_mapping(model, add_legacy=False) if not isinstance(c, PrefixChange)]


class DiskNames:
    """The translation of a model's names in memory to the names in its checkpoint.

    It works before and after experts are split or layers are packed, and on the meta device.
    """

    def __init__(self, model: nn.Module) -> None:
        conversions = saved_conversions(model) if hasattr(model, "config") else []
        backwards = conversions[::-1]
        self._renamings = [c.reverse_transform() for c in backwards if isinstance(c, WeightRenaming)]
        converters = [c for c in backwards if isinstance(c, WeightConverter)]
        self._converters = [c.reverse_transform() for c in converters if not _is_per_expert(c)]
        # Readers know experts by the architecture's names, even if this model came from fused tensors.
        known = get_model_conversion_mapping(model, add_legacy=False) if hasattr(model, "config") else []
        self._experts = [c.reverse_transform() for c in known if isinstance(c, WeightConverter) and _is_per_expert(c)]
        self._on_loading = [c for c in known if isinstance(c, WeightConverter) and not _is_per_expert(c)]
        #: Whether `save_pretrained` stores fused experts one by one, even if they are dense.
        self.saves_experts_apart = any(map(_is_per_expert, converters))
        self._templates: dict[tuple[str, str], str | None] = {}
        self._modules = {name for name, _ in model.named_modules(remove_duplicate=False)}

    def of(self, name: str) -> str:
        """The stored name of a module or tensor. A Parameter of fused experts is only renamed, and not taken apart."""
        if not (self._renamings or self._experts):
            return name
        # Conversions are written for tensors, and mostly for `weight`.
        if self._is_module(name):
            return self._of_tensor(f"{name}.weight").removesuffix(".weight")
        module, _, leaf = name.rpartition(".")
        if parse_split_tensor(f"{module}.weight") or leaf.startswith(("weight_", "input_")):
            return f"{self.of(module)}.{leaf}"
        return self._of_tensor(name)

    def is_converted(self, module_name: str) -> bool:
        """Whether dense checkpoints hold this Linear in another form: fused with others, split or permuted."""
        return any(c._scoped_match(f"{module_name}.weight") for c in self._converters)

    def would_convert(self, key: str) -> bool:
        """Whether loading would rearrange a tensor that is stored as the model holds it."""
        return any(c._scoped_match(key) for c in self._on_loading)

    def stacks_experts(self, experts: str) -> bool:
        """Whether loading can stack experts that are stored one by one into the fused module of this name."""
        return self._expert_template(experts, "down_proj") is not None

    def _is_module(self, name: str) -> bool:
        return name in self._modules or parse_split_tensor(f"{name}.weight") is not None

    def _of_tensor(self, key: str) -> str:
        if self._experts and (parts := parse_split_tensor(key)):
            experts, index, projection, kind = parts
            if (experts, projection) not in self._templates:
                self._templates[experts, projection] = self._expert_template(experts, projection)
            if template := self._templates[experts, projection]:
                key = f"{template.replace('*', index)}.{kind}"
        return _rename(key, self._renamings)

    def _expert_template(self, experts: str, projection: str) -> str | None:
        """The stored name of an expert's projection, with `*` for the expert's number.

        The result is None if the architecture does not store its experts one by one.
        """
        for fused, projections in FUSED_PROJECTIONS.items():
            if projection not in projections:
                continue
            for converter in self._experts:
                key, matched = converter.rename_source_key(f"{experts}.{fused}")
                if matched is not None:
                    patterns = converter.target_patterns
                    key = key.replace(patterns[0], patterns[projections.index(projection)])
                    return key.rstrip("$").removesuffix(".weight")
        return None


class MemoryNames:
    """The translation of a checkpoint's names to those in a model, by the conversions of a load in progress.

    `tensors` holds the names of all the tensors that the model has.
    """

    def __init__(
        self, conversions: Sequence[WeightRenaming | WeightConverter], tensors: Collection[str], base_model_prefix: str
    ) -> None:
        self._renamings = [c for c in conversions if isinstance(c, WeightRenaming)]
        self._converters = [c for c in conversions if isinstance(c, WeightConverter)]
        self._tensors = tensors
        self._prefix = f"{base_model_prefix}."

    def renamed(self, key: str) -> str:
        """A stored tensor's name after transformers' renamings, which never change values."""
        return _rename(key, self._renamings)

    def _name_in_model(self, key: str) -> str | None:
        """The name under which the model holds a tensor, with or without the base model's prefix, or None.

        The prefix may differ because a checkpoint with a head loads into a base model, and the other way round.
        """
        return next((k for k in (key.removeprefix(self._prefix), self._prefix + key, key) if k in self._tensors), None)

    def of(self, key: str, convert: bool = True) -> tuple[str | None, bool]:
        """The name of the model's tensor that a stored one goes into, or None, and whether it is rearranged on the way.

        With `convert` false, only renamings apply.
        """
        renamed = self.renamed(key)
        if convert:
            for converter in self._converters:
                if converter._scoped_match(renamed) and (
                    held := self._name_in_model(converter.rename_source_key(renamed)[0])
                ):
                    return held, True
        return self._name_in_model(renamed) or self._name_in_model(key), False

    def of_expert(self, module: str) -> tuple[str, str] | None:
        """The names of the model's experts module and of the split Linear that a stored expert's Linear goes into.

        The result is None for a layer that belongs to no expert.
        """
        key = self.renamed(f"{module}.weight")
        index = next((part for part in reversed(key.split(".")) if part.isdecimal()), None)
        if index is None:
            return None
        for converter in self._converters:
            if converter._scoped_match(key) and _is_per_expert(converter):
                target, pattern = converter.rename_source_key(key)
                if held := self._name_in_model(target.rstrip("$")):
                    experts, _, fused = held.rpartition(".")
                    return (
                        experts,
                        f"{experts}.{index}.{FUSED_PROJECTIONS[fused][converter.source_patterns.index(pattern)]}",
                    )
        parts = parse_split_tensor(key)
        if parts and (held := self._name_in_model(f"{parts.experts}.down_proj")):
            experts = held.removesuffix(".down_proj")
            return experts, f"{experts}.{index}.{parts.projection}"
        return None
