"""Running a written checkpoint on a few tokens, beside the model as it was calibrated.

Comparing the tensors alone cannot show that a model reads its weights in a way that packed layers do not serve.
"""

import warnings
from contextlib import ExitStack
from functools import lru_cache, partial

import torch
from torch import Tensor, nn

from hf_quant_plugin.errors import CheckpointError, FallbackWarning
from hf_quant_plugin.formats.storage import decode_rows
from hf_quant_plugin.kernels import select_kernel
from hf_quant_plugin.loading.streaming import StreamedModel
from hf_quant_plugin.make.calibration.engine.trace import main_output
from hf_quant_plugin.make.calibration.passes.outcome import Outcome
from hf_quant_plugin.make.data.batches import Batch, probes, random_ids, to_batches
from hf_quant_plugin.make.sequential.lazy_weights import LazyWeights, evicting, isolated
from hf_quant_plugin.make.sequential.replay import distance
from hf_quant_plugin.modeling.blocks import find_blocks
from hf_quant_plugin.modeling.embeddings import head_of
from hf_quant_plugin.nn.linear import is_conv1d
from hf_quant_plugin.nn.ops import dense_weight
from hf_quant_plugin.nn.packed import PackedModule
from hf_quant_plugin.nn.quantized_cache import set_kv_rounding
from hf_quant_plugin.utils.modules import override_forward

#: The number of parts in which a dense head is read.
_HEAD_SLICES = 16
#: The largest relative difference between the two outputs. Both models run the same kernels in float32, so they
#: usually agree to the last bits.
_TOLERANCE = 1e-2


class _CalibratedWeights:
    """A weight reader for the dense meta model, which gives its weights as they were smoothed and quantized."""

    def __init__(self, dense: StreamedModel, outcome: Outcome) -> None:
        assert dense.weights is not None
        self._model = dense.model
        self._stored = dense.weights
        self._outcome = outcome
        self._last_edited = lru_cache(1)(self.read)

    def read(self, name: str) -> Tensor:
        """A Parameter's value after the run: dequantized if its layer was packed, and otherwise smoothed."""
        path = name.removesuffix(".weight")
        if (layer := self._outcome.plan.layers.get(path)) is None:
            return self._outcome.edited(name, self._stored.read(name))
        weight = dense_weight(layer.scheme, self._outcome.tensors(path), layer.shape[1])
        return weight.T if is_conv1d(self._model.get_submodule(path)) else weight

    def rows(self, name: str, indices: Tensor) -> Tensor:
        """These rows of a Parameter's value after the run."""
        path = name.removesuffix(".weight")
        if layer := self._outcome.plan.layers.get(path):
            return decode_rows(layer.scheme, self._outcome.tensors(path), layer.shape[1], indices)
        return self._last_edited(name)[indices] if self._outcome.is_edited(name) else self._stored.rows(name, indices)


def check_reload(dense: StreamedModel, outcome: Outcome, rows: list[Batch] | None, reloaded: StreamedModel) -> None:
    """Raise CheckpointError if the written checkpoint gives other outputs than the model as it was calibrated.

    `rows` are the calibration data, if any was read. Activations are not quantized, since that would amplify noise.
    """
    try:
        batches = probes(to_batches(rows or random_ids(dense.model), dense.model))
        expected = _run_calibrated(dense, outcome, batches)
    except Exception as error:  # Models raise whatever torch does, and may need inputs that nobody gave.
        message = f"The checkpoint reloads, but was not run, since the dense model does not run here ({error!s:.200})."
        warnings.warn(message, FallbackWarning, stacklevel=2)
        return
    try:
        gap = distance(_run_reloaded(reloaded, batches), expected)
        problem = None if gap <= _TOLERANCE else f"its output differs by {gap:.1%} from the calibrated model's"
    except Exception as error:
        problem = f"it fails to run ({error!s:.300})"
    if problem:
        raise CheckpointError(
            f"The written checkpoint was not kept: {problem}. {type(dense.model).__name__} may use a weight in a way "
            "that packed layers cannot serve; add that layer to `ignore`, and please report it. The same command "
            "with --no-reload-check writes the finished work as it is."
        )


def _run_calibrated(dense: StreamedModel, outcome: Outcome, batches: list[Batch]) -> list[Tensor]:
    """The outputs of the dense model with the run's results in place of its weights, on the packed layers' kernels."""
    layers = {dense.model.get_submodule(name): layer for layer in outcome.plan.weights for name in layer.linears}
    untied = {dense.model.get_submodule(name) for name in outcome.plan.untied}
    weights = LazyWeights(dense.model, source=_CalibratedWeights(dense, outcome), untied=untied)

    def forward(module: nn.Module, x: Tensor) -> Tensor:
        layer = layers[module]
        kernel = select_kernel(layer.scheme, outcome.tensors(layer.name), layer.shape[1], "auto", False)
        return kernel(x, None if module.bias is None else weights.get(module, "bias"))

    with ExitStack() as stack:
        for module in layers:
            override_forward(module, partial(forward, module), stack)
        return _outputs(weights, batches)


def _run_reloaded(reloaded: StreamedModel, batches: list[Batch]) -> list[Tensor]:
    """The outputs of the written checkpoint, without rounding of activations, keys or values."""
    for module in reloaded.model.modules():
        if isinstance(module, PackedModule):
            module.quantize_activations = False
        else:
            set_kv_rounding(module, False)
    return _outputs(LazyWeights(reloaded.model, source=reloaded.weights), batches)


def _outputs(weights: LazyWeights, batches: list[Batch]) -> list[Tensor]:
    """A model's main output for each batch, computed with one block in memory at a time."""
    blocks = find_blocks(weights.model).values()
    head = head_of(weights.model)
    with isolated(weights.device, seed=0), weights, evicting(weights, blocks), ExitStack() as stack:
        if type(head) is nn.Linear and "forward" not in head.__dict__:
            override_forward(head, partial(_run_head_in_slices, weights, head), stack)
        return [main_output(weights, batch) for batch in batches]


def _run_head_in_slices(weights: LazyWeights, head: nn.Linear, x: Tensor) -> Tensor:
    """The logits of a dense head, whose weight is read a slice at a time.

    In float32, the whole head can be larger than anything else that the run holds.
    """
    slices = torch.arange(head.out_features).chunk(_HEAD_SLICES)
    logits = torch.cat([x @ weights.rows(weights.slot(head), rows).T for rows in slices], -1)
    return logits if head.bias is None else logits + head.bias
