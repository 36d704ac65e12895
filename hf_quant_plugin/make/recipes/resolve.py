"""Resolving a recipe against a model, which gives a Plan.

Every mistake that names and shapes can show is raised here, before any work starts.
"""

import copy
from collections.abc import Mapping

from torch import nn
from transformers import PreTrainedModel

from hf_quant_plugin.errors import RecipeError, UnsupportedError
from hf_quant_plugin.formats.scheme import SCALED_PACKED_INT, QuantArgs, Scheme
from hf_quant_plugin.make.algorithms.modifier import Quantizer
from hf_quant_plugin.make.algorithms.settings import RecipeGroup
from hf_quant_plugin.make.recipes import group_sizes, preset_adaptation
from hf_quant_plugin.make.recipes.diagnostics import diagnose
from hf_quant_plugin.make.recipes.index import ModuleIndex
from hf_quant_plugin.make.recipes.plan import Layer, Plan, select_folds
from hf_quant_plugin.make.recipes.recipe import Recipe
from hf_quant_plugin.make.recipes.rotations import select_rotated
from hf_quant_plugin.modeling.blocks import matrix, packable_linears
from hf_quant_plugin.modeling.expert_names import experts_of
from hf_quant_plugin.modeling.fused import fused_sets, model_type_of
from hf_quant_plugin.nn.embedding import is_table, table_scheme
from hf_quant_plugin.nn.packed import PackedModule
from hf_quant_plugin.nn.quantized_cache import attention_modules, check_scale_names, kv_heads
from hf_quant_plugin.utils.wording import some
from hf_quant_plugin.write.runtimes.base import PresetRules, Runtime
from hf_quant_plugin.write.runtimes.served_layers import ServedLayer
from hf_quant_plugin.write.runtimes.table import get_runtime


def resolve(
    recipe: Recipe, model: PreTrainedModel, group_size: int | None = None, runtime: Runtime | None = None
) -> Plan:
    """The Plan that a recipe gives for a model, whose experts are split and which may be on the meta device.

    `group_size` replaces the recipe's group sizes. Presets adapt to `runtime`, which is by default the plugin's loader.
    """
    rules = (runtime or get_runtime(None)).preset_rules
    return _Resolver(copy.deepcopy(recipe), model, rules).resolve(group_size)


class _Resolver:
    """The state of one call of `resolve`. It edits its recipe, so that the recipe reproduces the run."""

    def __init__(self, recipe: Recipe, model: PreTrainedModel, rules: PresetRules) -> None:
        if any(isinstance(module, PackedModule) for module in model.modules()):
            raise UnsupportedError("The model is already quantized. Start from the dense model that it was made from.")
        self.model = model
        self.index = ModuleIndex(model)
        self.model_type = model_type_of(model)
        self.plan = Plan(recipe, {}, [], None, [], [], [], [])
        self.rules = rules
        self.quantizers = recipe.quantizers
        self.linears = packable_linears(model)
        self.tables = {name: entry.module for name, entry in self.index.items() if is_table(entry.module)}
        self.by_weight: dict[tuple[int, int, Scheme, bool], Layer] = {}

    def resolve(self, group_size: int | None) -> Plan:
        """Fill in the plan: assign each quantizer its layers, then find the folds and the rotations."""
        plan = self.plan
        if group_size is not None:
            self._override_group_size(group_size)
        written = [(m.name, [*m.ignore, *vars(m).get("unquantized", ())]) for m in plan.recipe.modifiers]
        for quantizer in self.quantizers:
            if plan.recipe.preset and quantizer is self.quantizers[0]:
                self._assign_preset(quantizer)
            else:
                self._assign(quantizer)
        for names in fused_sets(self.linears, self.model_type):
            members = [plan.layers[name] for name in names if name in plan.layers]
            for member in members:
                member.fused = members
        plan.dense = [name for name in self.linears if name not in plan.layers]
        plan.kv_cache_scheme = self._cache_scheme()
        for modifier in (*(m for m in plan.recipe.modifiers if m not in self.quantizers), *self.quantizers):
            if smoothing := modifier.needs.smoothing:
                plan.selections.append(select_folds(modifier, smoothing, self.model, self.index))
        rotating = [(m, m.needs.rotation) for m in plan.recipe.modifiers if m.needs.rotation]
        plan.rotations = [select_rotated(modifier, rotation, self.model) for modifier, rotation in rotating]
        if not all(modifier.needs.rotation for modifier in plan.recipe.modifiers[: len(rotating)]):
            plan.notes.append("Rotations run first, although the recipe lists them later.")
        searching = [s.modifier.title for s in plan.selections if s.smoothing.layers == "quantized"]
        if searching and not plan.layers:
            plan.notes.append(f"The recipe has no quantizer, so {searching[0]} searches for int4 in groups of 128.")
        last = plan.recipe.modifiers[-1]
        if self.quantizers and last is not self.quantizers[-1] and last.needs.smoothing:
            plan.notes.append("Smoothing runs before rounding, although the recipe lists it last.")
        diagnose(plan, self.index, self.model, written)
        return plan

    def _override_group_size(self, size: int) -> None:
        """Give this group size to every config group that has integer weights in groups."""
        changed = False
        for modifier in self.quantizers:
            for label, group in modifier.config_groups.items():
                if group.weights.type == "int" and group.weights.strategy == "group":
                    if size < 0 and group.weights.actorder == "group":
                        raise RecipeError("actorder 'group' needs groups; drop it, or use a positive group size.")
                    modifier.config_groups[label] = group_sizes.with_group_size(group, size)
                    changed = True
        if not changed:
            raise RecipeError(
                "--group-size (group_size) was given, but the recipe has no integer groups; leave it out."
            )

    def _assign_preset(self, modifier: Quantizer) -> None:
        """Add a preset's layers to the plan, leaving dense those that the runtime could not run."""
        plan = self.plan
        (group,) = modifier.config_groups.values()
        modifier.ignore += preset_adaptation.always_dense(self.model, self.linears, self.rules)
        wanted = self._as_served(dict.fromkeys(self.linears.keys() - set(modifier.ignore), group.scheme))
        if experts := preset_adaptation.weight_only_experts(group, wanted, self.model_type, self.rules):
            modifier.config_groups["experts"] = experts
            plan.fallbacks.append(
                f"The experts' inputs are not quantized, since {self.rules.title} has no {plan.recipe.preset} for them."
            )
        self._assign(modifier)
        assigned = self._as_served({name: layer.scheme for name, layer in plan.layers.items()})
        for reason, names in preset_adaptation.refused_layers(assigned, self.model_type, self.rules).items():
            modifier.ignore += names
            plan.fallbacks.append(f"Left dense, since {reason}: {some(names)}.")
            for name in names:
                plan.layers.pop(name).names.remove(name)
            if not plan.layers:
                raise RecipeError(f"{plan.recipe.preset} leaves every layer dense, since {reason}. Use another preset.")

    def _as_served(self, schemes: Mapping[str, Scheme]) -> list[ServedLayer]:
        """All the model's Linears as a runtime sees them. Those that `schemes` lacks are dense."""
        shapes = {name: matrix(module).shape for name, module in self.linears.items()}
        return [ServedLayer(name, rows, columns, schemes.get(name)) for name, (rows, columns) in shapes.items()]

    def _members(self, modifier: Quantizer) -> dict[str, list[str]]:
        """The names of the layers in each of a quantizer's config groups, by the group's label.

        A target that matches Linears takes no embedding tables, since few readers load those packed.
        """
        label_of = {target: label for label, group in modifier.config_groups.items() for target in group.targets}
        matched = self.index.select([*label_of, *modifier.unquantized])
        modifier.ignore += [n for n, found in matched.items() if found[0] in modifier.unquantized and n in self.linears]
        modifier.unquantized = []
        ignored = self.index.select(modifier.ignore)
        useful = {target for name, targets in matched.items() if name in self.linears for target in targets}
        for_tables = {t for name, targets in matched.items() if name in self.tables for t in targets} - useful
        for target in label_of:
            if target in useful or target in for_tables:
                continue
            if other := next((name for name, targets in matched.items() if target in targets), None):
                raise RecipeError(
                    f"{modifier.name}: the target {target!r} matches no Linear or Embedding, only modules such as "
                    f"{other} ({self.index[other].classes[0]}), which cannot be quantized. Remove it."
                )
            raise self.index.unmatched(target, f"{modifier.name}: the target")
        members: dict[str, list[str]] = {label: [] for label in modifier.config_groups}
        special = []
        for name, targets in matched.items():
            if name in self.linears and name not in ignored:
                members[label_of[targets[0]]].append(name)
            elif name in self.tables and name not in ignored and (own := [t for t in targets if t in for_tables]):
                if own[0] in label_of:
                    members[label_of[own[0]]].append(name)
            elif name not in ignored and isinstance(self.index[name].module, nn.Linear | nn.Embedding):
                special.append(name)
        if special:
            self.plan.fallbacks.append(
                f"Left dense, since they are not plain Linear layers: {some(special)}. A table needs its own target."
            )
        return members

    def _assign(self, modifier: Quantizer) -> None:
        """Add the layers that a quantizer targets to the plan, each with its scheme."""
        count = len(self.plan.layers)
        for label, names in self._members(modifier).items():
            widths = {name: matrix(self.index[name].module).shape[1] for name in names}
            group, names = self._fit(modifier, modifier.config_groups[label], widths)
            modifier.config_groups[label] = group
            scheme = group.scheme
            if (smoothing := modifier.needs.smoothing) and not smoothing.folded:
                scheme = Scheme(weights=scheme.weights, format=SCALED_PACKED_INT)
            elif scheme.has_channel_scale:
                raise RecipeError(f"The format {scheme.format} is for TEQModifier with folding: false; leave it out.")
            elif not group.format:
                scheme = self.rules.with_format(scheme, routed=any(map(experts_of, names)))
            if names:
                self.plan.groups.append((group.targets, scheme))
            for name in names:
                self._add(name, scheme, modifier)
        if modifier.config_groups and len(self.plan.layers) == count:
            raise RecipeError(
                f"{'The preset' if self.plan.recipe.preset else modifier.name} quantizes nothing: all its targets "
                "are ignored. Shorten --ignore (ignore), or the recipe's ignore list."
            )

    def _fit(self, modifier: Quantizer, group: RecipeGroup, widths: dict[str, int]) -> tuple[RecipeGroup, list[str]]:
        """A config group with its group size fitted to its layers, and the names of the layers that it then fits."""
        lenient = group.fit_group_size or (self.plan.recipe.preset and group.weights.type != "int")
        if group.fit_group_size:
            group, reason = group_sizes.fit(group, widths, self.rules)
            self.plan.notes.append(f"Group size {group.weights.group_size}: {reason}.")
        bad = group_sizes.misfits(group, widths, modifier.bypass_divisibility_checks)
        if bad and (not lenient or len(bad) == len(widths)):
            raise group_sizes.misfit_error(group, widths, bad)
        if bad:
            modifier.ignore += bad
            self.plan.fallbacks.append(f"Left dense, since no usual group size divides their width: {some(bad)}.")
        skipped = set(bad)
        return group, [name for name in widths if name not in skipped]

    def _add(self, name: str, scheme: Scheme, modifier: Quantizer) -> None:
        """Add one module to the plan. Modules that share a weight, a quantizer and a scheme share one Layer."""
        if earlier := self.plan.layers.get(name):
            raise RecipeError(
                f"{name} is a target of both {earlier.modifier.name} and {modifier.name}. "
                "A layer is quantized once; add it to the ignore list of one of them."
            )
        module = self.index[name].module
        is_lookup = name in self.tables
        if is_lookup and modifier.needs.scope == "model":
            raise RecipeError(f"{modifier.name} cannot quantize the table {name}; give it to another modifier.")
        scheme = table_scheme(scheme) if is_lookup else scheme
        # A rotation of the residual stream gives a tied head other values than its table.
        apart = is_lookup and any(m.needs.rotation and m.needs.rotation.residual for m in self.plan.recipe.modifiers)
        rows, columns = matrix(module).shape
        layer = Layer([], (rows, columns), matrix(module).dtype, scheme, modifier)
        layer = self.by_weight.setdefault((id(module.weight), id(modifier), scheme, apart), layer)
        layer.names.append(name)
        if is_lookup:
            layer.tables.append(name)
        layer.fused = [layer]
        self.plan.layers[name] = layer

    def _cache_scheme(self) -> QuantArgs | None:
        """The recipe's scheme for the key-value cache, if it has one, checked against the model."""
        schemes = [modifier.kv_cache_scheme for modifier in self.quantizers if modifier.kv_cache_scheme]
        if any(scheme != schemes[0] for scheme in schemes):
            raise RecipeError("Two modifiers have different kv_cache_scheme settings; keep one.")
        if schemes and not attention_modules(self.model):
            raise RecipeError("The model has no key-value cache; remove kv_cache_scheme.")
        if schemes:
            for attention in attention_modules(self.model).values():
                check_scale_names(attention)
        if schemes and schemes[0].strategy == "attn_head":
            for attention in attention_modules(self.model).values():
                kv_heads(attention, self.model.config)  # This raises if the module caches no heads.
        return schemes[0] if schemes else None
