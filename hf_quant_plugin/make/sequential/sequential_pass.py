"""The sequential pass: many batches go through a model together, one pause point at a time.

Each batch runs the model's own `forward` in a greenlet, which pauses when it enters a module that is a pause point. So
the model needs no symbolic tracing, whatever it does between its blocks. A layer sees inputs from earlier layers that
are already quantized, and only the weights between two pause points are in memory. While the batches wait before a
block, their calls of it can be replayed.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor, nn

from hf_quant_plugin.make.sequential.lazy_weights import LazyWeights
from hf_quant_plugin.make.sequential.replay import Replay, first_tensor, float_tensors, on_entry, on_exit
from hf_quant_plugin.make.sequential.spill import Activations, Spill
from hf_quant_plugin.nn.experts import SplitExperts


class BatchRun(greenlet):
    """One batch's forward pass, which can pause at a module and resume later."""

    #: The input of the module at the present pause point.
    input: Tensor
    #: While the run waits before a replayed block, its call of that block.
    call: Replay
    #: The indices and weights of the experts that this run chose last.
    routing: tuple[Tensor, ...] = ()
    #: For a run that replays one block, the waiting run whose call it replays.
    origin: "BatchRun | None" = None
    #: The dense output of the block at the present pause point, once `dense_outputs` has computed it.
    output: Tensor | None = None

    def __init__(
        self,
        forward: Callable[[], object],
        number: int,
        activations: Activations,
        quantized: bool = True,
        partner: "BatchRun | None" = None,
    ) -> None:
        super().__init__(forward)
        #: The batch's index.
        self.number = number
        self.activations = activations
        #: Whether the run goes through the layers quantized so far, or else through the dense model.
        self.quantized = quantized
        #: For a quantized run in a paired pass, the same batch's run through the dense model.
        self.partner = partner
        #: The inputs of the watched modules in the present block.
        self.seen: dict[nn.Module, Tensor] = {}


def current_run(replays: bool = False) -> BatchRun | None:
    """The batch run that is executing now, if any. A run that replays one block counts only if `replays` is set."""
    run = getcurrent()
    if isinstance(run, BatchRun) and (replays or run.origin is None):
        return run
    return None


@dataclass(frozen=True)
class PassSettings:
    """What a sequential pass does besides pausing the batches."""

    #: Whether the batches run to the end of `forward`. Otherwise they are abandoned at the last pause point.
    to_end: bool = False
    #: Whether each batch goes through the dense model too. The quantized run then takes the dense run's routing.
    paired: bool = False
    #: The modules whose inputs are kept in `BatchRun.seen`.
    watched: Collection[nn.Module] = ()
    #: The model's blocks. Entering one clears `BatchRun.seen`.
    blocks: Collection[nn.Module] = ()
    #: The blocks whose calls are recorded in `BatchRun.call`. Inside them, a quantized run keeps its own routing.
    replayed: Collection[nn.Module] = ()
    #: The objects that a replay shares with the recorded call, by id. See `Replay`.
    uncopied: dict[int, Any] = field(default_factory=dict)
    #: The module that the batches go through, if that is one block and not the whole model.
    scope: nn.Module | None = None


class SequentialPass:
    """A context in which batches go through a model together, and wait for each other at each pause point.

    Iterating over the pass gives each pause point in turn, and `waiting_runs()` gives the batches that wait there.
    `pause_points` must be in the order of their calls. `forward(batch)` calls the model on one of `batches`.
    """

    def __init__(
        self,
        lazy_weights: LazyWeights,
        pause_points: Sequence[nn.Module],
        batches: Sequence[Any],
        forward: Callable[[Any], object],
        spill: Spill | None = None,
        settings: PassSettings | None = None,
    ) -> None:
        self._lazy_weights = lazy_weights
        self._pause_points = pause_points
        self._spill = spill or Spill()
        self._settings = settings or PassSettings()
        self._order = {module: index for index, module in enumerate(pause_points)}
        #: The index of the present pause point.
        self._cursor = -1
        self._runs: list[BatchRun] = []
        for number, batch in enumerate(batches):
            dense = None
            if self._settings.paired:
                dense = BatchRun(partial(forward, batch), number, Activations(self._spill), quantized=False)
                self._runs.append(dense)
            self._runs.append(BatchRun(partial(forward, batch), number, Activations(self._spill), partner=dense))
        self._own = set(self._runs)
        #: The runs that wait at each pause point, by its index.
        self._waiting: dict[int, list[BatchRun]] = {-1: list(self._runs)}
        self._hooks = ExitStack()
        self._grad = torch.is_grad_enabled()
        self._inference = torch.is_inference_mode_enabled()
        kinds = {"cpu", lazy_weights.device.type}
        self._autocasts = [(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)) for kind in kinds]

    def __enter__(self) -> Self:
        settings = self._settings
        self._hooks.enter_context(
            on_entry({*self._pause_points, *settings.watched, *settings.blocks}, self._on_arrival)
        )
        if settings.paired:
            scope = self._lazy_weights.model if settings.scope is None else settings.scope
            experts = {module for module in scope.modules() if isinstance(module, SplitExperts)}
            experts -= {module for block in settings.replayed for module in block.modules()}
            self._hooks.enter_context(on_entry(experts, self._share_routing))
        return self

    def __exit__(self, *_: object) -> None:
        for run in self._runs:
            activations = run.activations
            run.throw()
            run.__dict__.clear()
            # A tensor that is still alive is one that the model has cached, and must return to its device.
            self._spill.reload(activations)
        self._runs.clear()
        self._own.clear()
        self._waiting.clear()
        self._hooks.close()
        self._lazy_weights.evict()

    def __iter__(self) -> Iterator[nn.Module]:
        for index, pause_point in enumerate(self._pause_points):
            self._advance()
            self._cursor = index
            yield pause_point
        if self._settings.to_end:
            self._advance()

    def waiting_runs(self) -> Iterator[BatchRun]:
        """The quantized runs that wait at the present pause point. Each is offloaded again after the caller's turn.

        A run whose partner has not come to the same pause point loses that partner for good.
        """
        waiting = self._waiting.get(self._cursor, [])
        present = set(waiting)
        for run in waiting:
            if run.quantized:
                if run.partner not in present:
                    run.partner = None
                yield run
                self._spill.offload(run.activations)
                if run.partner is not None:
                    self._spill.offload(run.partner.activations)

    def inputs(self) -> Iterator[Tensor]:
        """The `[tokens, K]` input that each waiting batch has for the module at the present pause point."""
        return (run.input.to(self._lazy_weights.device).flatten(0, -2) for run in self.waiting_runs())

    def resume(self, run: BatchRun) -> None:
        """Let a run go on to its next pause point, or to its end."""
        self._spill.reload(run.activations)
        run.__dict__.pop("call", None)
        run.output = None
        # A replay starts by copying the arguments of its origin. A greenlet is true once it has started.
        has_started = bool(run)
        with self.loaded(None if has_started else run.origin), run.activations:
            index = run.switch()
        if run.dead:
            run.__dict__.pop("input", None)
            run.seen.clear()
        else:
            self._waiting.setdefault(index, []).append(run)
            self._spill.offload(run.activations)

    @contextmanager
    def loaded(self, run: BatchRun | None) -> Iterator[None]:
        """A context in which the tensors of a waiting run and its partner are on their device."""
        # Only a greenlet that has started and not yet ended is true, and only such a run has tensors.
        runs = [] if run is None else [each for each in (run, run.partner) if each]
        for each in runs:
            self._spill.reload(each.activations)
        try:
            yield
        finally:
            for each in runs:
                self._spill.offload(each.activations)

    def within(
        self, pause_points: Sequence[nn.Module], paired: bool, watched: Collection[nn.Module]
    ) -> "SequentialPass":
        """An inner pass through replays of the block at the present pause point. This pass's runs go on waiting."""
        origins = [run for run in self.waiting_runs() if run.partner is not None or not paired]

        def forward(origin: BatchRun) -> None:
            run = current_run(replays=True)
            source = origin if run is not None and run.quantized else origin.partner
            assert source is not None
            source.call.run()

        settings = PassSettings(paired=paired, watched=watched, scope=self._pause_points[self._cursor])
        inner = SequentialPass(self._lazy_weights, pause_points, origins, forward, self._spill, settings)
        for run in inner._runs:
            run.origin = origins[run.number]
        return inner

    def dense_outputs(self, block: nn.Module, of_partners: bool) -> dict[BatchRun, Tensor]:
        """The main output of `block` with dense weights, for each run that waits before it.

        With `of_partners` that is the dense model's output, and the partners then wait at the block's exit. Without, it
        is the dense block's output on the run's own input. The outputs are kept within the memory budget.
        """
        outputs = {}
        for run in list(self.waiting_runs()):
            holder = run.partner if of_partners else run
            if holder is None:
                continue
            if holder.output is None and of_partners:
                self._waiting[self._cursor].remove(holder)
                with on_exit([block], self._pause_after_block):
                    self.resume(holder)
            elif holder.output is None:
                with self.loaded(run), run.activations:
                    run.output = next(float_tensors(run.call.run()), None)
            if holder.output is not None:
                outputs[run] = holder.output
        return outputs

    def _pause_after_block(self, _: nn.Module, __: Any, output: Any) -> None:
        """A forward hook that keeps a block's output in the current run, and pauses that run at the block's exit."""
        run = current_run()
        assert run is not None
        run.output = next(float_tensors(output), None)
        self._pause(run, self._cursor)

    def _pause(self, run: BatchRun, index: int) -> None:
        """Suspend the calling run, to wait at the pause point of this index until it is resumed."""
        assert run.parent is not None
        with self._outer_modes():
            run.parent.switch(index)

    def _advance(self) -> None:
        """Resume all runs at the present pause point, and then evict the weights that they have read."""
        # A dense run goes first, since the quantized run of the same batch takes its routing.
        for run in sorted(self._waiting.pop(self._cursor, []), key=lambda run: (run.number, run.quantized)):
            self.resume(run)
        self._lazy_weights.evict()

    @contextmanager
    def _outer_modes(self) -> Iterator[None]:
        """A context with the grad mode and autocast that held when the pass was made.

        Both belong to the thread, so a run that pauses must set aside whatever its model has set.
        """
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self._inference))
            stack.enter_context(torch.set_grad_enabled(self._grad))
            for arguments in self._autocasts:
                stack.enter_context(torch.autocast(*arguments))
            yield

    def _on_arrival(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        """A forward pre-hook that records a watched module's input, and pauses the run at a later pause point."""
        run = current_run(replays=True)
        x = first_tensor(args, kwargs)
        if run is None or run not in self._own or x is None:
            return
        if module in self._settings.blocks:
            run.seen.clear()
        if module in self._settings.watched:
            run.seen[module] = x
        if self._order.get(module, -1) > self._cursor:
            run.input = x
            if module in self._settings.replayed:
                run.call = Replay(module, args, kwargs, self._settings.uncopied, paused=True)
            self._pause(run, self._order[module])

    def _share_routing(self, _: nn.Module, args: Any, kwargs: Any) -> Any:
        """A forward pre-hook that gives a quantized run the experts that its dense partner chose.

        Both models then send the same tokens to each expert, so that the expert's inputs can be compared.
        """
        if (run := current_run(replays=True)) is None or run not in self._own:
            return None
        if len(args) > 1:
            run.routing = tuple(args[1:])
        else:
            run.routing = tuple(kwargs[key] for key in ("top_k_index", "top_k_weights") if key in kwargs)
        if run.partner is None or len(run.partner.routing) != 2 or len(args) not in (1, 3):
            return None
        run.routing = tuple(tensor.to(args[0].device) for tensor in run.partner.routing)
        return (args[0], *run.routing), {}
