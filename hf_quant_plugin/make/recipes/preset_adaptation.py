"""How a preset adapts to a model: what it leaves dense, and what it changes so that a runtime loads the result."""

from collections.abc import Mapping, Sequence

from torch import nn

from hf_quant_plugin.make.algorithms.settings import RecipeGroup
from hf_quant_plugin.modeling.blocks import ancestors, find_blocks, find_routers, find_towers
from hf_quant_plugin.modeling.expert_names import ALL_EXPERTS_TARGET
from hf_quant_plugin.write.runtimes.base import PresetRules
from hf_quant_plugin.write.runtimes.served_layers import ServedLayer, fused_modules


def always_dense(model: nn.Module, linears: Mapping[str, nn.Module], rules: PresetRules) -> list[str]:
    """The Linears that every preset leaves dense: heads, towers, routers, and those that the runtime needs dense."""
    blocks, towers = find_blocks(model), find_towers(model)
    routers = {router for block in blocks.values() for router in find_routers(block)}

    def stays_dense(name: str) -> bool:
        path = set(ancestors(name))
        is_outside_blocks = bool(blocks) and blocks.keys().isdisjoint(path)
        is_in_tower = not towers.isdisjoint(path)
        return is_outside_blocks or is_in_tower or linears[name] in routers or rules.is_always_dense(name)

    return list(filter(stays_dense, linears))


def weight_only_experts(
    group: RecipeGroup, layers: Sequence[ServedLayer], model_type: str, rules: PresetRules
) -> RecipeGroup | None:
    """A config group that quantizes only the weights of the routed experts, if the runtime needs their inputs dense."""
    experts = [layer for layer in layers if layer.routed and layer.scheme is not None]
    if not experts or group.weights.type != "int" or group.input_activations is None:
        return None
    if rules.takes_experts(group.scheme, experts, model_type):
        return None
    return RecipeGroup(targets=[ALL_EXPERTS_TARGET], weights=group.weights, fit_group_size=group.fit_group_size)


def refused_layers(layers: Sequence[ServedLayer], model_type: str, rules: PresetRules) -> dict[str, list[str]]:
    """The quantized layers that the runtime could not run, by the reason. A fused module is refused as a whole."""
    found: dict[str, list[str]] = {}
    for module in fused_modules(layers, model_type):
        if reason := rules.reason_to_stay_dense(module, model_type):
            found.setdefault(reason, []).extend(layer.name for layer in module if layer.scheme is not None)
    return found
