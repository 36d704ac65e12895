"""How a preset adapts to a model: what it leaves dense, and what it changes so that vLLM loads the result."""

from collections.abc import Mapping, Sequence

from torch import nn

from hf_quant_plugin.make.algorithms.settings import RecipeGroup
from hf_quant_plugin.modeling.blocks import ancestors, find_blocks, find_routers, find_towers
from hf_quant_plugin.write.runtimes.vllm.layers import (
    ServedLayer,
    is_always_dense,
    layer_refusals,
    misses_w4afp8_kernel,
    served_sets,
)
from hf_quant_plugin.write.runtimes.vllm.schemes import is_w4afp8, scheme_refusal, with_served_format

_EXPERTS_TARGET = r"re:.*experts\.\d+\.\w+$"


def spared(model: nn.Module, linears: Mapping[str, nn.Module]) -> list[str]:
    """The Linears that every preset leaves dense: heads, towers, routers, and those that vLLM loads only dense."""
    blocks, towers = find_blocks(model), find_towers(model)
    routers = {router for block in blocks.values() for router in find_routers(block)}

    def is_spared(name: str) -> bool:
        path = set(ancestors(name))
        outside = bool(blocks) and blocks.keys().isdisjoint(path)
        return outside or not towers.isdisjoint(path) or linears[name] in routers or is_always_dense(name)

    return list(filter(is_spared, linears))


def weight_only_experts(group: RecipeGroup, layers: Sequence[ServedLayer], model_type: str) -> RecipeGroup | None:
    """A group for the routed experts among `layers`, if vLLM takes their integer weights only with dense inputs."""
    experts = [layer for layer in layers if layer.routed and layer.scheme is not None]
    if not experts or group.weights.type != "int" or group.input_activations is None:
        return None
    scheme = with_served_format(group.scheme, routed=True)
    if scheme_refusal(scheme, routed=True) or (is_w4afp8(scheme) and any(layer_refusals(experts, model_type))):
        return RecipeGroup(targets=[_EXPERTS_TARGET], weights=group.weights, fit_group_size=group.fit_group_size)
    return None


def unserved(layers: Sequence[ServedLayer], model_type: str) -> dict[str, list[str]]:
    """By reason, the quantized layers that must stay dense for vLLM. A fused set stays dense as a whole."""
    found: dict[str, list[str]] = {}
    for members in served_sets(layers, model_type):
        names = [layer.name for layer in members if layer.scheme is not None]
        reasons = [reason for reason, _ in layer_refusals(members, model_type)]
        if 0 < len(names) < len(members):
            reasons.append("vLLM fuses them with a dense layer")
        if misses_w4afp8_kernel(members):
            reasons.append("vLLM's W4AFP8 kernel does not take their number of outputs")
        if reasons:
            found.setdefault(reasons[0], []).extend(names)
    return found
