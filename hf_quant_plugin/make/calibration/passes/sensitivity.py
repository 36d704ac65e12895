"""The sensitivity pass for a size target: predict how much KL divergence each grid would add in each layer.

A backward pass gives the cost of an error in each row of a weight, and a forward pass that in each column. Each grid is
then tried on a sample of the rows. `algorithms.fisher` has the mathematics.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from hf_quant_plugin.kernels.devices import widen
from hf_quant_plugin.make.algorithms.fisher import add_lookups, add_rows, fisher_noise, held_out_costs, token_energy
from hf_quant_plugin.make.algorithms.modifier import Smoothing
from hf_quant_plugin.make.algorithms.observers import GridRule, fit_scales, round_to_nearest
from hf_quant_plugin.make.algorithms.statistics import InputStatistics
from hf_quant_plugin.make.calibration.engine.model_errors import first_line, must_end_run
from hf_quant_plugin.make.calibration.engine.resume import ResumeEntry
from hf_quant_plugin.make.calibration.engine.session import Session
from hf_quant_plugin.make.calibration.passes.smoothing import limit_batches
from hf_quant_plugin.make.data.batches import Batch, call, count_tokens, to_batches
from hf_quant_plugin.make.recipes.plan import FusedSet, Losses
from hf_quant_plugin.make.sequential.replay import float_tensors, on_exit
from hf_quant_plugin.make.sequential.spill import Activations
from hf_quant_plugin.modeling.blocks import matrix
from hf_quant_plugin.modeling.expert_names import experts_of
from hf_quant_plugin.nn.embedding import is_table
from hf_quant_plugin.utils.modules import override_forward

#: The weights' error is measured on about this many rows of a set.
_ROWS = 48
#: The share of a block's loss that is left once later layers have corrected their drift.
_AFTER_DRIFT = 0.7
#: The key of the rows' sensitivities in the resume state.
_GRADIENTS = "sensitivity"
#: Some rows of a weight, and what a squared error costs at each of their values.
_Sample = tuple[Tensor, Tensor]


def sensitivity_tokens(total: int) -> int:
    """About how many tokens the sensitivity pass uses, if the calibration data has `total`."""
    return min(max(total // 8, 1024), 8192, total)


def sensitivity_batches(rows: Sequence[Batch], model: nn.Module, tokens: int) -> list[Batch]:
    """The batches of the sensitivity pass, with rows from all over the data and about `tokens` tokens in each."""
    total = sum(count_tokens(row) or 256 for row in rows)
    few = limit_batches(list(rows), Smoothing(max_tokens=sensitivity_tokens(total)))
    return to_batches(few, model, tokens)


class SensitivityPass:
    """The pass that predicts the loss of each candidate grid, for each set of layers that must share a grid.

    The session's plan says which algorithm will quantize. Its schemes do not matter.
    """

    def __init__(self, session: Session, sets: Sequence[FusedSet]) -> None:
        self.session = session
        self.sets = sets
        self.needs = session.plan.recipe.quantizers[0].needs
        self.names = {session.module(name): name for fused in sets for name in fused.names}
        self.set_of = {name: fused for fused in sets for name in fused.names}
        self.in_blocks = {module for block in session.trace.blocks for module in block.modules()}
        #: The sensitivity of each row, for each layer that got a usable gradient.
        self.rows: dict[str, Tensor] = {}
        #: The samples that have not been scored yet.
        self.samples: dict[FusedSet, list[_Sample]] = {}

    def run(self) -> Losses:
        """The predicted loss of each grid for each set. A set that no token or no gradient reached is left out."""
        session, state = self.session, self.session.resume_state
        if _GRADIENTS not in state:
            state.put(_GRADIENTS, self._row_sensitivities())
            state.commit()
        entry = state.get(_GRADIENTS)
        if failures := entry.info["failures"]:
            session.fallbacks.add(type(session.lazy_weights.model).__name__, f"No gradient passes ({failures[0]})")
        self.rows = {name: total for name, total in entry.tensors.items() if total.any() and total.isfinite().all()}
        self._measure_sets([fused for fused in self.sets if _losses_key(fused) not in state])
        found = {fused: state.info(_losses_key(fused))["losses"] for fused in self.sets if _losses_key(fused) in state}
        return {fused: dict(zip(fused.grids, losses, strict=True)) for fused, losses in found.items()}

    def _row_sensitivities(self) -> ResumeEntry:
        """The squared output gradients `Σ g²` of each layer, summed over all tokens for each row of its weight.

        An expert has one sum for all its rows. If a backward pass fails, the entry has only the failures.
        """
        session, ranks = self.session, self.session.ranks
        sizes = {name: 1 if experts_of(name) else len(matrix(module)) for module, name in self.names.items()}
        flat = torch.zeros(sum(sizes.values()), device=session.lazy_weights.device)
        totals = dict(zip(sizes, flat.split(list(sizes.values())), strict=True))
        failures = []
        own = list(enumerate(session.batches))[ranks.rank :: ranks.size]
        with session.progress.stage("Measuring sensitivity", len(own), share=0.6) as advance:
            for number, batch in own:
                try:
                    self._add_gradients(batch, totals, session.seed + number)
                except RuntimeError as error:
                    if must_end_run(error):
                        raise
                    failures.append(first_line(error))
                session.lazy_weights.evict()
                advance(1)
        ranks.sum_(flat)
        failures = [failure for found in ranks.gather(failures) for failure in found]
        return ResumeEntry({} if failures else totals, {"failures": failures})

    def _add_gradients(self, batch: Batch, totals: dict[str, Tensor], seed: int) -> None:
        """Run a batch forward, then backward from a random gradient, and add the squared gradients to `totals`."""
        lazy_weights = self.session.lazy_weights
        # Adding this to each layer's output makes gradients flow there, though no weight requires one.
        zero = torch.zeros((), device=lazy_weights.device, requires_grad=True)

        def watch(module: nn.Module, args: Any, output: Tensor) -> Tensor:
            total = totals[self.names[module]]
            output = output + zero
            if not is_table(module):
                energy = token_energy(args[0].detach()) if args else total.new_ones(())
                output.register_hook(lambda gradient: add_rows(total, gradient, energy, pooled))
            elif args:  # a subclass may scale the rows
                gain = output.detach().norm() / nn.functional.embedding(args[0], module.weight).norm()  # type: ignore[arg-type]
                output.register_hook(partial(add_lookups, total, args[0], gain))
            return output

        with torch.enable_grad(), on_exit(self.names, watch), self._checkpointed_blocks():
            output = call(lazy_weights.model, batch, lazy_weights.device)
            logits = getattr(output, "logits", None)
            main = next(float_tensors(output)) if logits is None else logits
            # The gradient hooks read this flag. If they held `main` itself, its graph would keep it alive.
            pooled = main.dim() < 3
            torch.autograd.grad(main, zero, fisher_noise(main.detach(), logits is not None, seed))

    @contextmanager
    def _checkpointed_blocks(self) -> Iterator[None]:
        """A context with gradient checkpointing of each block, which holds the weights of one block at a time.

        Only the blocks' inputs are kept, within the memory budget. The backward pass runs each block again.
        """
        lazy_weights, spill = self.session.lazy_weights, self.session.spill
        stack = ExitStack()

        def alone(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            lazy_weights.evict()
            return forward(*args, **kwargs)

        def checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with torch.autograd.graph.saved_tensors_hooks(keep, fetch):
                return checkpoint(partial(alone, forward, **kwargs), *args, use_reentrant=False)

        def keep(tensor: Tensor) -> Tensor:
            # Each copy has its own record, so that offloading it does not visit those of all earlier blocks.
            with Activations(spill) as activations:
                copy = tensor.detach().clone()
            spill.offload(activations)
            stack.callback(spill.reload, activations)
            return copy

        def fetch(copy: Tensor) -> Tensor:
            spill.restore(copy.untyped_storage())
            return copy

        with stack:
            for block in self.session.trace.blocks:
                override_forward(block, partial(checkpointed, block.forward), stack)
            yield

    def _measure_sets(self, sets: Sequence[FusedSet]) -> None:
        """Run the batches through the model, and record the losses of these sets block by block."""
        session, trace = self.session, self.session.trace
        at: dict[nn.Module, list[str]] = {}
        for name in (name for fused in sets for name in fused.names if name in self.rows):
            if is_table(module := session.module(name)):
                self._sample_rows(name, torch.ones(matrix(module).shape[1], device=session.lazy_weights.device))
            elif module in trace.site:
                at.setdefault(trace.site[module], []).append(name)
        with (
            session.sequential(at, session.batches) as sequential,
            session.progress.stage("Trying grids", len(at)) as advance,
        ):
            for pause_point in sequential:
                if pause_point in trace.blocks:
                    self._score_samples()
                if names := at.get(pause_point):
                    costs = self._column_costs(sequential.inputs(), matrix(session.module(names[0])).shape[1])
                    if costs is not None:
                        for name in names:
                            self._sample_rows(name, costs)
                    advance(1)
        self._score_samples()

    def _column_costs(self, inputs: Iterator[Tensor], width: int) -> Tensor | None:
        """The `[K]` cost of a squared error in each column of a layer with these inputs, or None if all are zero."""
        statistics = InputStatistics(width, self.session.lazy_weights.device, {"sample"})
        for x in inputs:
            statistics.add(x)
        statistics.reduce(self.session.ranks)
        if not statistics.count or not statistics.sample.any():
            return None
        return held_out_costs(statistics.sample, "hessian" in self.needs.statistics, self.session.ranks)

    def _sample_rows(self, name: str, column_costs: Tensor) -> None:
        """Add a few rows of a layer's weight to its set's samples, with the cost of a squared error at each value.

        Rows are drawn at even steps through their shares of the loss, so that a few stand for all.
        """
        fused = self.set_of[name]
        weight = self.session.matrix(name)
        sensitivity = widen(self.rows[name].to(weight.device))
        sensitivity = sensitivity.expand(len(weight)) / (len(weight) / len(sensitivity))
        if self.needs.drift and self.session.module(name) in self.in_blocks:
            sensitivity = sensitivity * _AFTER_DRIFT
        shares = sensitivity * weight.norm(dim=1).square()
        count = -(-_ROWS // len(fused.names))
        if (total := shares.sum()) > 0:
            steps = (torch.arange(count, device=weight.device) + 0.5) * (total / count)
            rows = torch.searchsorted(shares.cumsum(0), steps)
            stands_for = sensitivity[rows] * (total / count) / shares[rows]
            self.samples.setdefault(fused, []).append((weight[rows], stands_for.float()[:, None] * column_costs))

    def _score_samples(self) -> None:
        """Round the sampled rows to each grid of their set, and commit the losses to the resume state."""
        session = self.session
        for fused, samples in self.samples.items():
            losses = torch.zeros(len(fused.grids))
            dtype = session.lazy_weights.slot(session.module(fused.names[0])).original.dtype
            for width in {rows.shape[1] for rows, _ in samples}:
                alike = (sample for sample in samples if sample[0].shape[1] == width)
                weight, importance = map(torch.cat, zip(*alike, strict=True))
                for index, args in enumerate(fused.grids):
                    rule = GridRule(args, dtype)
                    scales = fit_scales(weight, rule, importance, quick=True)
                    error = round_to_nearest(weight, rule, scales=scales).dequantize().sub_(weight)
                    losses[index] += error.square_().mul_(importance).sum().item() / 2
            # All ranks take the first one's losses, since they must choose the same grids.
            session.resume_state.put(
                _losses_key(fused), ResumeEntry(info={"losses": session.ranks.gather(losses.tolist())[0]})
            )
        self.samples.clear()
        session.resume_state.commit()
        session.lazy_weights.evict()


def _losses_key(fused: FusedSet) -> str:
    """The key of a set's losses in the resume state."""
    return f"sensitivity.{fused.names[0]}"
