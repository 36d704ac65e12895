"""The pass for block scope: a block's quantized weights are tuned together, against a dense teacher's output.

The quantization pass calls it where all batches wait before the block. Each step replays a batch's call of the
block on a copy of its arguments, so whatever the block writes to them reaches later blocks only once it is tuned.
"""

import math
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, mse_loss

from hf_quant_plugin.formats.activations import fake_quantize_activations
from hf_quant_plugin.formats.scheme import Scheme
from hf_quant_plugin.formats.storage import CHANNEL_SCALE, QuantizedWeight, decode, encode
from hf_quant_plugin.kernels.devices import device_for
from hf_quant_plugin.make.algorithms.modifier import Modifier
from hf_quant_plugin.make.calibration.engine.model_errors import first_line, must_end_run
from hf_quant_plugin.make.calibration.engine.resume import ResumeEntry
from hf_quant_plugin.make.calibration.engine.session import Product, Session, key_of
from hf_quant_plugin.make.calibration.passes.solving import ROUNDED, relative_error
from hf_quant_plugin.make.recipes.index import ModuleIndex
from hf_quant_plugin.make.recipes.plan import Layer
from hf_quant_plugin.make.sequential.replay import float_tensors
from hf_quant_plugin.make.sequential.sequential_pass import BatchRun, SequentialPass
from hf_quant_plugin.modeling.blocks import ancestors
from hf_quant_plugin.utils.modules import override_forward

# The first five complete the sentence "... did not tune these layers, since".
_OUTSIDE = "they are not called within a block"
_IDLE = "no calibration token reached them"
_FEW_ROWS = "too few rows gave their block a finite output"
_NO_GRADIENT = "no gradient passes through their block"
_NO_GAIN = "tuning did not lower their block's loss"
_DROPPED = "Rows with NaN or overflowing activations were left out of tuning"


class _NoGradientError(Exception):
    """The error for a block that cannot be replayed with autograd."""


class TuningPass:
    """The pass that runs the modifiers with block scope, such as AutoRound and QAD, on one block at a time."""

    def __init__(self, session: Session) -> None:
        self.session = session
        #: Each modifier with block scope, and the layers that it tunes.
        self.tuners: list[tuple[Modifier, set[Layer]]] = []
        for modifier, layers in session.plan.tuners:
            own = any(layer.modifier is modifier for layer in layers)
            ignored = {} if own else ModuleIndex(session.lazy_weights.model).select(modifier.ignore)
            self.tuners.append((modifier, {layer for layer in layers if ignored.keys().isdisjoint(layer.names)}))
        self.layers = {layer for _, layers in self.tuners for layer in layers}

    def tune(self, sequential: SequentialPass, block: nn.Module, layers: Sequence[Layer]) -> None:
        """Tune the `layers` of a block that have just been quantized, and replace their entries in the resume state.

        The batches of `sequential` must be waiting before the block.
        """
        session = self.session
        for number, (modifier, selected) in enumerate(self.tuners):
            if not (own := [layer for layer in layers if layer in selected]):
                continue
            runs = list(sequential.waiting_runs())
            outputs = sequential.dense_outputs(block, modifier.needs.teacher == "model")
            targets = {run: output for run, output in outputs.items() if output.isfinite().all()}
            replayed = _ReplayedBlock(session, sequential, block, own, targets)
            reasons, losses = self._tune_with(modifier, replayed)
            info = {
                "untuned": reasons,
                "losses": losses,
                "dropped": any(session.ranks.gather(len(targets) < len(runs))),
            }
            session.resume_state.put(_block_key(number, session.trace.names[block]), ResumeEntry(info=info))
            session.lazy_weights.evict()

    def _tune_with(
        self, modifier: Modifier, block: "_ReplayedBlock"
    ) -> tuple[dict[str, str | None], list[float] | None]:
        """Tune a block with one modifier, and store the result if it lowers the loss.

        The first value returned has the reason why each layer was not tuned, or None if it was. The second is the loss
        before and after, or None if nothing was stored.
        """
        names = [layer.name for layer in block.layers]
        if len(block.rows) < modifier.needs.least_rows:
            return dict.fromkeys(names, _FEW_ROWS), None
        try:
            before = block.loss(block.start, block.rows)
            results = modifier.tune(block)
            after = before if results is block.start else block.loss(results, block.rows)
        except _NoGradientError as error:
            return dict.fromkeys(names, f"{_NO_GRADIENT} ({error})"), None
        if not after < before:
            return dict.fromkeys(names, _NO_GAIN), None
        reached = set[str]().union(*self.session.ranks.gather(block.reached))
        for layer, weight, result in zip(block.layers, block.weights, results, strict=True):
            entry = self.session.resume_state.get(key_of(layer))
            info = {**entry.info, "error": relative_error(weight, result), "measured_on": "weight"}
            if layer.modifier is modifier and layer.name in reached:  # the trace alone may have missed it
                info["fallbacks"] = [reason for reason in info["fallbacks"] if reason != ROUNDED]
            tensors = entry.tensors | encode(layer.scheme, result, layer.dtype)
            self.session.resume_state.put(key_of(layer), ResumeEntry(tensors, info))
        return {name: None if name in reached else _IDLE for name in names}, [before, after]

    def report(self) -> None:
        """Add the notes and fallbacks of tuning to the session.

        They are read from the resume state, so that a resumed run reports the same.
        """
        session = self.session
        names = session.trace.names
        blocks = {names[block] for block in session.trace.blocks}
        reached = [names[block] for block in session.trace.order if block in session.trace.blocks]
        for number, (modifier, layers) in enumerate(self.tuners):
            keys = {
                name: _block_key(number, name) for name in reached if _block_key(number, name) in session.resume_state
            }
            infos = {name: session.resume_state.info(key) for name, key in keys.items()}
            reasons = {name: reason for info in infos.values() for name, reason in info["untuned"].items()}
            for layer in (layer for layer in session.plan.weights if layer in layers):
                usual = _OUTSIDE if blocks.isdisjoint(ancestors(layer.name)) else _IDLE
                if reason := reasons.get(layer.name, usual):
                    session.fallbacks.add(layer.name, f"{modifier.title} did not tune these layers, since {reason}")
            for name in (name for name, info in infos.items() if info["dropped"]):
                session.fallbacks.add(name, _DROPPED)
            if ratios := [info["losses"][1] / info["losses"][0] for info in infos.values() if info["losses"]]:
                session.notes.append(
                    f"{modifier.title} lowered the calibration loss of {len(ratios)} of {len(infos)} blocks, "
                    f"by a median of {1 - statistics.median(ratios):.1%}."
                )


def _block_key(number: int, block: str) -> str:
    """The key in the resume state of what the tuning modifier of this `number` did to the named block."""
    return f"tuning{number}.{block}"


class _ReplayedBlock:
    """The `algorithms.modifier.Block` that a modifier tunes, whose losses come from replays of the waiting calls.

    `targets` has the teacher's output for each run. Each rank replays its own rows, and all get the same losses and
    gradients.
    """

    def __init__(
        self,
        session: Session,
        sequential: SequentialPass,
        module: nn.Module,
        layers: list[Layer],
        targets: dict[BatchRun, Tensor],
    ) -> None:
        self.session = session
        self.sequential = sequential
        self.module = module
        self.layers = layers
        self.targets = targets
        ranks = session.ranks
        #: This rank's runs, by the number of their calibration row.
        self.runs = {run.number * ranks.size + ranks.rank: run for run in targets}
        self.rows = sorted(row for rows in ranks.gather(list(self.runs)) for row in rows)
        self.seed = (session.seed + 7919 * session.trace.positions[module]) % 2**32
        self.weights = [session.matrix(layer.name) for layer in layers]
        self.rules = [session.rule(layer) for layer in layers]
        #: The names of the layers that this rank's tokens reached.
        self.reached: set[str] = set()
        name = session.trace.names[module]
        inside = {m: session.plan.layers.get(path) for path, m in module.named_modules(prefix=name)}
        self.layer_of = {m: layer for m, layer in inside.items() if layer and key_of(layer) in session.resume_state}
        self.stored = {layer: self._stored_tensors(layer) for layer in (*layers, *self.layer_of.values())}
        self.start = [decode(layer.scheme, self.stored[layer], layer.shape[1]) for layer in layers]
        self.dtype = _gradient_dtype(layers, session.lazy_weights.device)
        #: The dequantized weights of the block's other quantized layers.
        self.frozen = {
            layer: decode(layer.scheme, self.stored[layer], layer.shape[1]).dequantize().to(self.dtype)
            for layer in self.stored.keys() - set(layers)
        }

    def _stored_tensors(self, layer: Layer) -> dict[str, Tensor]:
        tensors = self.session.resume_state.get(key_of(layer)).tensors
        return {name: tensor.to(self.session.lazy_weights.device) for name, tensor in tensors.items()}

    def shuffled(self, rows: Sequence[int], generator: torch.Generator) -> list[int]:
        """The rows in a random order in which the ranks take turns."""
        taken = Counter[int]()
        turns = {}
        for index in torch.randperm(len(rows), generator=generator).tolist():
            rank = rows[index] % self.session.ranks.size
            turns[rows[index]] = taken[rank]
            taken[rank] += 1
        return sorted(turns, key=turns.__getitem__)

    def loss(self, weights: Sequence[QuantizedWeight], rows: Sequence[int]) -> float:
        """The mean loss on these rows, computed in float32 from the tensors as they would be stored."""
        stored = dict(self.stored)
        total = 0.0
        for layer, weight in zip(self.layers, weights, strict=True):
            stored[layer] = stored[layer] | encode(layer.scheme, weight, layer.dtype)
        with self._layers_computing({layer: self.session.product(layer, stored[layer], True) for layer in stored}):
            for run in (self.runs[row] for row in rows if row in self.runs):
                total += self._row_loss(run).item()
        total = sum(self.session.ranks.gather(total)) / len(rows)
        return total if math.isfinite(total) else math.inf

    def gradients(self, values: Sequence[Tensor], rows: Sequence[int]) -> list[Tensor]:
        """The gradient of the mean loss on these rows for each fake-quantized weight in `values`, summed over ranks."""
        weights = self.frozen | dict(zip(self.layers, values, strict=True))
        sums: dict[Layer, Tensor] = {}
        products: dict[Layer, Product] = {}
        leaves = [weights[layer].detach().to(self.dtype).requires_grad_() for layer in self.layers]
        for layer, leaf in zip(self.layers, leaves, strict=True):
            weights[layer] = leaf
        for layer, weight in weights.items():
            products[layer] = partial(_fake_quantized_product, layer.scheme, self.stored[layer], weight)
        with self._layers_computing(products):
            for run in (self.runs[row] for row in rows if row in self.runs):
                with torch.enable_grad():
                    loss = self._row_loss(run) / len(rows)
                if not (loss.requires_grad and loss.isfinite()):  # a row may reach none of the tuned experts
                    continue
                for layer, part in zip(self.layers, torch.autograd.grad(loss, leaves, allow_unused=True), strict=True):
                    if part is not None:
                        sums[layer] = sums[layer].add_(part) if layer in sums else part.float()
        totals = (sums[layer] if layer in sums else values[0].new_zeros(layer.shape) for layer in self.layers)
        return [self.session.ranks.sum_(total).nan_to_num_(0.0, 0.0, 0.0) for total in totals]

    def _row_loss(self, run: BatchRun) -> Tensor:
        """The mean squared error between a replay of one run's call of the block and the teacher's output."""
        with self.sequential.loaded(run):
            output = next(float_tensors(run.call.run()))
            # The backward pass must not depend on a tensor that is about to be offloaded.
            return mse_loss(output, self.targets[run].to(output.device, copy=True))

    @contextmanager
    def _layers_computing(self, products: dict[Layer, Product]) -> Iterator[None]:
        """A context in which each of the block's quantized layers computes its function in `products`.

        If the block fails on any rank, all ranks raise `_NoGradientError`.
        """
        failure = None
        with ExitStack() as stack:
            for module, layer in self.layer_of.items():
                forward = partial(self._forward, module, layer, products[layer])
                override_forward(module, forward, stack)
            try:
                yield
            except RuntimeError as error:
                if must_end_run(error):
                    raise
                failure = first_line(error)
        if failures := [text for text in self.session.ranks.gather(failure) if text is not None]:
            raise _NoGradientError(failures[0])

    def _forward(self, module: nn.Module, layer: Layer, product: Product, x: Tensor) -> Tensor:
        """A layer's output by `product`. The layer is noted as reached if it got any token."""
        if x.numel():
            self.reached.add(layer.name)
        return product(x, None if module.bias is None else self.session.lazy_weights.get(module, "bias"))


def _fake_quantized_product(
    scheme: Scheme, stored: dict[str, Tensor], weight: Tensor, x: Tensor, bias: Tensor | None
) -> Tensor:
    """A quantized layer's output for a fake-quantized `weight`. Gradients pass straight through the rounding of `x`."""
    if scheme.has_channel_scale:
        x = x * stored[CHANNEL_SCALE]
    if scheme.input_activations is not None:
        x = x + (fake_quantize_activations(x.detach(), scheme.input_activations, stored) - x.detach())
    output = linear(x.to(weight.dtype), weight).to(x.dtype)
    return output if bias is None else output + bias


def _gradient_dtype(layers: Sequence[Layer], device: torch.device) -> torch.dtype:
    """The dtype of the matrix products that give gradients.

    It is bfloat16 where the device multiplies that fast and its rounding is far below the grids', and else float32.
    """
    is_fast = device_for(device).fast_precision == "bfloat16"
    return torch.bfloat16 if is_fast and all(layer.scheme.weights.num_bits <= 4 for layer in layers) else torch.float32
