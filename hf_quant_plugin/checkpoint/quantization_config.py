"""Building the `quantization_config` that describes a model's packed layers to vLLM and stock transformers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from torch import nn

from hf_quant_plugin.checkpoint.stock_loader import stock_refusal
from hf_quant_plugin.errors import UnsupportedError
from hf_quant_plugin.formats.compressed_tensors import LINEARS_GUARD, CompressedConfig, Group
from hf_quant_plugin.formats.scheme import FLOAT_BYTES, INT_BYTES, MXFP8, NAIVE_BYTES, QuantArgs, Scheme
from hf_quant_plugin.formats.storage import is_packed_int
from hf_quant_plugin.formats.targets import Matcher, class_names
from hf_quant_plugin.modeling.names import DiskNames
from hf_quant_plugin.nn.experts import Expert, is_fused_experts, layout_of
from hf_quant_plugin.nn.linear import is_conv1d
from hf_quant_plugin.nn.packed import PackedModule

_LINEAR = ("Linear", "Module")
#: vLLM's head is no Linear, and in a multimodal model has a prefix that it does not add to a target without a dot.
_HEAD_TARGET = "re:.*lm_head$"
#: vLLM holds the layers of these towers in a child `vision_model`, which transformers has dropped.
_NESTED_TOWERS = ("CLIPVisionModel", "SiglipVisionModel", "Siglip2VisionModel")


@dataclass(frozen=True)
class _ModuleView:
    """A module as other readers see it when they match a config's targets.

    Servers go by its name on disk, and stock transformers by its name in memory, so `names` has both.
    """

    names: tuple[str, ...]
    classes: tuple[str, ...]
    scheme: Scheme | None = None
    #: Whether some reader takes the module for a Linear. Servers do so with routers and experts.
    linear: bool = True
    #: Whether the module is a projection of a routed expert.
    routed: bool = False


def _misleads_readers(name: str, layer: PackedModule, names: DiskNames) -> bool:
    """Whether other readers would transpose or permute a layer that we store as it multiplies."""
    return layer.transposed or (not layer.routed and names.would_convert(f"{name}.weight"))


def _module_views(model: nn.Module, names: DiskNames) -> Iterator[_ModuleView]:
    """A view of each module with a weight that a config's targets could select, with fused experts one by one."""
    modules = dict(model.named_modules(remove_duplicate=False))
    towers = tuple(f"{name}." for name, module in modules.items() if type(module).__name__ in _NESTED_TOWERS)
    for name, module in modules.items():
        weight = module._parameters.get("weight")
        if isinstance(module, nn.Embedding):
            scheme = module.scheme if isinstance(module, PackedModule) else None
            yield _ModuleView(tuple(dict.fromkeys([names.of(name), name])), class_names(module), scheme, linear=False)
        elif isinstance(module, nn.Linear) or is_conv1d(module):
            routed = isinstance(modules[name.rpartition(".")[0]], Expert)
            known = (names.of(name),) if routed else tuple(dict.fromkeys([names.of(name), name]))
            for inner in (name.removeprefix(tower) for tower in towers if name.startswith(tower)):
                if known[0].endswith(inner) and "vision_model." not in known[0]:
                    known += (f"{known[0].removesuffix(inner)}vision_model.{inner}",)
            if isinstance(module, PackedModule):
                classes = (*_LINEAR, "Conv1D") if module.transposed else _LINEAR
                yield _ModuleView(known, classes, module.scheme, routed=routed)
            else:
                yield _ModuleView(known, class_names(module))
        elif is_fused_experts(module):
            parts = [part for parts in layout_of(module).values() for part in parts]
            for index in range(len(module.get_parameter("down_proj"))):
                yield from (_ModuleView((names.of(f"{name}.{index}.{part}"),), _LINEAR) for part in parts)
        elif weight is not None:
            router = weight.dim() == 2 and "Norm" not in type(module).__name__
            yield _ModuleView((names.of(name),), class_names(module), linear=router)


def _selection(targets: Sequence[str], modules: Sequence[_ModuleView]) -> list[_ModuleView]:
    """The packed layers that `targets` select.

    The list is empty if readers would disagree on a layer, or if the targets also select what `ignore` will not list.
    """
    matcher = Matcher(targets)
    selected = []
    for module in modules:
        if module.scheme is None and module.linear:
            continue
        hits = [matcher.best([name], module.classes) is not None for name in module.names]
        if any(hits):
            if not all(hits) or module.scheme is None:
                return []
            selected.append(module)
    return selected


def _groups(preferred: Sequence[Sequence[str]], modules: Sequence[_ModuleView]) -> tuple[Group, ...]:
    """The config groups for the packed Linears, which cover them all and do not overlap.

    A layer that none of the `preferred` lists of targets selects is listed by name.
    """
    uncovered = dict.fromkeys(module for module in modules if module.scheme is not None)
    found: list[tuple[Sequence[str], list[_ModuleView]]] = []
    for targets in preferred:
        selected = _selection(targets, modules)
        if len({module.scheme for module in selected}) == 1 and all(module in uncovered for module in selected):
            found.append((targets, selected))
            for module in selected:
                uncovered.pop(module, None)
    if uncovered and len({module.scheme for module in modules} - {None}) == 1:
        # One class says what the preferred targets and a list of names would.
        found = [(["Linear"], [module for module in modules if module.scheme is not None])]
        uncovered = {}
    by_scheme: dict[Scheme | None, list[_ModuleView]] = {}
    for module in uncovered:
        by_scheme.setdefault(module.scheme, []).append(module)
    found += [([name for module in members for name in module.names], members) for members in by_scheme.values()]
    # Stock transformers takes the first group for that of the experts.
    found.sort(key=lambda pair: not any(module.routed for module in pair[1]))
    heads = {module for module in modules if any(name.endswith("lm_head") for name in module.names)}
    groups = []
    for targets, members in found:
        if heads and heads.issubset(members) and _HEAD_TARGET not in targets:
            targets = [*targets, _HEAD_TARGET]
        assert members[0].scheme is not None
        groups.append(Group(tuple(targets), members[0].scheme))
    return tuple(groups)


def _table_groups(tables: Sequence[_ModuleView]) -> list[Group]:
    """The config groups for the packed embeddings.

    If these have one scheme, their target is the class `Embedding`, since vLLM finds an embedding only by its class.
    """
    names: dict[Scheme, list[str]] = {}
    for table in tables:
        if table.scheme is not None:
            names.setdefault(table.scheme, []).extend(table.names)
    return [Group(("Embedding",) if len(names) == 1 else tuple(own), scheme) for scheme, own in names.items()]


def _guards(modules: Sequence[_ModuleView]) -> tuple[str, ...]:
    """The guards that a config needs: LINEARS_GUARD if one layer could silently be decoded by another's scheme."""
    schemes = {module.scheme for module in modules if module.scheme is not None}
    widths = {scheme.weights.num_bits for scheme in schemes if is_packed_int(scheme)}
    byte_schemes = [scheme for scheme in schemes if scheme.format in (INT_BYTES, FLOAT_BYTES, NAIVE_BYTES)]
    mixes_scales_with_exponents = byte_schemes and any(scheme.format == MXFP8 for scheme in schemes)
    return (LINEARS_GUARD,) if len(widths) > 1 or mixes_scales_with_exponents else ()


def build_config(
    model: nn.Module,
    groups: Sequence[tuple[Sequence[str], Scheme]],
    kv_cache_scheme: QuantArgs | None = None,
    ignore: Sequence[str] = (),
) -> CompressedConfig:
    """The config that describes a model's packed layers, which may be on the meta device. The model is not changed.

    The targets of `groups` are kept where they select layers of one scheme. Every dense Linear is ignored by name,
    and so are the other modules that `ignore` names in full.
    """
    names = DiskNames(model)
    everything = dict(model.named_modules(remove_duplicate=False))
    packed = {name: module for name, module in everything.items() if isinstance(module, PackedModule)}
    if wrapped := [name for name in packed if name.endswith(".base_layer")]:
        raise UnsupportedError(
            f"{wrapped[0].removesuffix('.base_layer')} is wrapped in an adapter. Save the adapter with the PEFT "
            "model's save_pretrained, or unload it to save the base model."
        )
    modules = list(_module_views(model, names))
    ignored = [name for module in modules if module.scheme is None and module.linear for name in module.names]
    if plain := {entry for entry in ignore if not entry.startswith("re:")}:
        dense = ((name, names.of(name)) for name in everything if name and name not in packed)
        ignored += [stored for name, stored in dense if name in plain or stored in plain]
    tables = [module for module in modules if "Embedding" in module.classes]
    if any(table.scheme for table in tables):
        ignored += [name for table in tables if table.scheme is None for name in table.names]
    # To the Linears' targets, a packed table is as much in the way as a dense one.
    others = [replace(module, scheme=None) if "Embedding" in module.classes else module for module in modules]
    config = CompressedConfig(
        groups=(*_groups([targets for targets, _ in groups], others), *_table_groups(tables)),
        ignore=tuple(dict.fromkeys(ignored)),
        kv_cache_scheme=kv_cache_scheme,
        guards=_guards(modules),
        module_layout=any(_misleads_readers(name, layer, names) for name, layer in packed.items()),
    )
    return replace(config, stock_refusal=stock_refusal(model, config, names))


def is_portable(config: CompressedConfig | None) -> bool:
    """Whether readers without the plugin can load a checkpoint with this config."""
    if config is None:
        return True
    schemes = [group.scheme for group in config.groups]
    return not config.module_layout and all(s.weights.grid.is_portable and not s.has_channel_scale for s in schemes)
