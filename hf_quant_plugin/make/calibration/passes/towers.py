"""Leaving dense the image and audio encoders that the calibration data does not reach."""

from collections.abc import Sequence

from hf_quant_plugin.errors import DataError
from hf_quant_plugin.make.calibration.engine.trace import trace_model
from hf_quant_plugin.make.data.batches import Batch
from hf_quant_plugin.make.recipes.plan import Plan
from hf_quant_plugin.make.sequential.lazy_weights import LazyWeights
from hf_quant_plugin.modeling.blocks import ancestors, find_blocks, find_towers
from hf_quant_plugin.utils.wording import some


def spare_idle_towers(lazy_weights: LazyWeights, plan: Plan, batches: Sequence[Batch]) -> None:
    """Take out of the plan the image and audio encoders that no batch reaches, with the layers that lead from them.

    Layers whose method needs no data stay in the plan. The plan's notes and fallbacks say what is left dense.
    """
    model = lazy_weights.model
    found = find_towers(model)
    blocks = find_blocks(model)
    towers = sorted(name for name in found if found.isdisjoint(list(ancestors(name))[1:]))
    if not towers:
        return
    trace = trace_model(lazy_weights, batches)
    reached = {outer for module in trace.site for outer in ancestors(trace.names[module])}
    idle = [name for name in towers if name not in reached]

    def is_idle(name: str) -> bool:
        path = set(ancestors(name))
        is_connector = name not in reached and blocks.keys().isdisjoint(path) and found.isdisjoint(path)
        return not path.isdisjoint(idle) or (bool(idle) and is_connector)

    spared = [layer for layer in plan.weights if layer.needs_inputs and all(map(is_idle, layer.names))]
    if spared and len(spared) == len(plan.weights):
        raise DataError(f"The calibration data reaches no layer of {some(idle)}. Add images or audio to it.")
    for layer in spared:
        layer.modifier.ignore += layer.names
        plan.dense += layer.names
        for name in layer.names:
            del plan.layers[name]
    packed = {outer for name in plan.layers for outer in ancestors(name)}
    dense = [name for name in towers if name not in packed]
    if unseen := [name for name in dense if name in idle]:
        message = f"Left dense, since they saw no data: {some(unseen)}."
        if spared:
            plan.fallbacks.append(f"{message} Add images or audio to the data to quantize them.")
        else:
            plan.notes.append(message)
    if seen := [name for name in dense if name not in idle]:
        plan.notes.append(f"Left dense, since the recipe does not target them: {some(seen)}.")
