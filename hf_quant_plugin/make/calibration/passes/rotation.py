"""Folding offline rotations into the weights, before anything else is calibrated."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from hf_quant_plugin.errors import RecipeError
from hf_quant_plugin.make.calibration.engine.find_folds import TOLERANCE
from hf_quant_plugin.make.calibration.engine.trace import trace_model
from hf_quant_plugin.make.data.batches import Batch, random_ids, to_batches
from hf_quant_plugin.make.recipes.rotations import Rotated
from hf_quant_plugin.make.sequential.lazy_weights import Edit, LazyWeights
from hf_quant_plugin.make.sequential.replay import distance


def rotate(lazy_weights: LazyWeights, rotated: Rotated, batches: Sequence[Batch], seed: int) -> float:
    """Fold a modifier's rotations into the weights, and return the relative distance by which the output moved.

    If the output moves by more than rounding explains, a `RecipeError` is raised. Without `batches`, it is checked on
    random token ids.
    """
    model, modifier = lazy_weights.model, rotated.modifier
    if not batches:
        batches = to_batches(random_ids(model), model)
    expected = trace_model(lazy_weights, batches).outputs
    generator = torch.Generator().manual_seed(seed)

    def edit(name: str, change: Edit, leaf: str = "weight") -> None:
        if (module := model.get_submodule(name))._parameters.get(leaf) is not None:
            lazy_weights.edit(lazy_weights.slot(module, leaf), change)

    def rotate_outputs(name: str, rotation: Edit) -> None:
        edit(name, lambda weight: rotation(weight.T).T.contiguous())
        edit(name, rotation, "bias")

    if rotated.embedding is not None:
        residual = modifier.rotation(rotated.residual_size, generator)
        edit(rotated.embedding, residual)
        # An RMS norm commutes with a rotation once its weight has moved into the layers that read it.
        for norm, readers in rotated.readers.items():
            gain = lazy_weights.get(model.get_submodule(norm)).clone()
            edit(norm, torch.ones_like)
            for name in readers:
                edit(name, partial(_rotate_inputs, gain, residual))
        for name in rotated.writers:
            rotate_outputs(name, residual)
    if rotated.values:
        per_head = modifier.rotation(rotated.head_size, generator)
        for value, output in rotated.values:
            rotate_outputs(value, per_head)
            edit(output, per_head)
    error = distance(trace_model(lazy_weights, batches).outputs, expected)
    if not error <= 10 * TOLERANCE:
        raise RecipeError(
            f"{modifier.name} would change the output of {type(model).__name__} by {error:.1e}, so nothing was "
            "changed. R1 needs plain RMS norms before each block's attention and MLP, and no other. Use fewer "
            "rotations, or remove the modifier."
        )
    return error


def _rotate_inputs(gain: Tensor, rotation: Edit, weight: Tensor) -> Tensor:
    """A `[N, K]` weight with the preceding norm's `[K]` gain folded in, for inputs that have been rotated."""
    return rotation(weight * gain.to(weight.device))
