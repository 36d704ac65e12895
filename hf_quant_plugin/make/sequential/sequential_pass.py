"""The sequential pass: many batches go through a model together, one pause point at a time.

Each batch runs the model's own `forward` in a greenlet, which pauses when it enters a module that is a pause point.
So nothing is traced, whatever the model does between its blocks; a layer sees inputs from earlier layers that are
already quantized; and only the weights between two pause points are in memory. While the batches wait before a
block, their calls of it can be replayed.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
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
    """One batch on its way through the model."""

    #: Whether this goes through the layers quantized so far, or through the dense model.
    quantized = True
    #: For a quantized task, the same batch in the dense model, if that is being run too.
    partner: "BatchRun | None" = None
    #: The batch's index.
    number = 0
    #: What the module at the present pause point is about to get.
    input: Tensor
    #: The inputs of the watched modules in the present block.
    seen: dict[nn.Module, Tensor]
    #: The experts that this task chose last, and their weights.
    routing: tuple[Any, ...] = ()
    activations: Activations
    #: While it waits before a block: that call.
    call: Replay
    #: The waiting task whose call this one replays, if it is not a run of the whole model.
    origin: "BatchRun | None" = None
    #: The output of the dense block at the present pause point, once asked for.
    output: Tensor | None = None


def current_task(replays: bool = False) -> BatchRun | None:
    """The running task. One that replays a block counts only if `replays` is set."""
    task = getcurrent()
    return task if isinstance(task, BatchRun) and (replays or task.origin is None) else None


class SequentialPass:
    """Iterating gives each pause point in turn, while `tasks()` gives the batches that wait there.

    `pause_points` are in the order of their calls. `forward(batch)` is only run to its end if `to_end` is set.
    `paired` runs each batch through the dense model too. `watched` modules have their inputs kept in `Task.seen`.
    Outside the `replayed` blocks, a quantized task takes its partner's routing. `uncopied` is as for `Replay`.
    """

    def __init__(
        self,
        lazy_weights: LazyWeights,
        pause_points: Sequence[nn.Module],
        batches: Sequence[Any],
        forward: Callable[[Any], object],
        spill: Spill | None = None,
        *,
        to_end: bool = False,
        paired: bool = False,
        blocks: Collection[nn.Module] = (),
        watched: Collection[nn.Module] = (),
        replayed: Collection[nn.Module] = (),
        uncopied: dict[int, Any] | None = None,
    ) -> None:
        self._lazy_weights, self._pause_points = lazy_weights, pause_points
        self._spill, self._to_end = spill or Spill(), to_end
        self._order = {module: index for index, module in enumerate(pause_points)}
        self._blocks, self._watched, self._paired = blocks, watched, paired
        self._replayed, self._uncopied = replayed, uncopied or {}
        self._cursor = -1
        self._tasks: list[BatchRun] = []
        for number, batch in enumerate(batches):
            dense = None
            for quantized in (False, True) if paired else (True,):
                task = BatchRun(partial(forward, batch))
                task.quantized, task.partner, task.number, task.seen = quantized, dense, number, {}
                task.activations = Activations(self._spill)
                self._tasks.append(dense := task)
        self._own = set(self._tasks)
        self._waiting: dict[int, list[BatchRun]] = {-1: list(self._tasks)}
        self._hooks = ExitStack()
        self._grad, self._inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        kinds = {"cpu", lazy_weights.device.type}
        self._autocasts = [(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)) for kind in kinds]

    def __enter__(self) -> Self:
        experts = {m for m in self._lazy_weights.model.modules() if isinstance(m, SplitExperts) and self._paired}
        experts -= {module for block in self._replayed for module in block.modules()}
        self._hooks.enter_context(on_entry({*self._pause_points, *self._watched, *self._blocks}, self._arrive))
        self._hooks.enter_context(on_entry(experts, self._share_routing))
        return self

    def __exit__(self, *_: object) -> None:
        for task in self._tasks:
            activations = task.activations
            task.throw()
            task.__dict__.clear()
            # Whatever is still alive, the model has cached.
            self._spill.reload(activations)
        self._tasks.clear()
        self._own.clear()
        self._waiting.clear()
        self._hooks.close()
        self._lazy_weights.evict()

    def __iter__(self) -> Iterator[nn.Module]:
        for index, pause_point in enumerate(self._pause_points):
            self._advance()
            self._cursor = index
            yield pause_point
        if self._to_end:
            self._advance()

    def tasks(self) -> Iterator[BatchRun]:
        """The quantized tasks at the present pause point. One whose partner is not there has none from then on."""
        waiting = self._waiting.get(self._cursor, [])
        present = set(waiting)
        for task in waiting:
            if task.quantized:
                if task.partner not in present:
                    task.partner = None
                yield task
                for read in filter(None, (task, task.partner)):
                    self._spill.offload(read.activations)

    def inputs(self) -> Iterator[Tensor]:
        """The `[tokens, K]` inputs of the present pause point."""
        return (task.input.to(self._lazy_weights.device).flatten(0, -2) for task in self.tasks())

    def resume(self, task: BatchRun) -> None:
        """Run a task to its next pause point, or to its end."""
        self._spill.reload(task.activations)
        task.__dict__.pop("call", None)
        task.output = None
        # A replay starts by copying the arguments of its origin.
        with self.loaded(None if task else task.origin), task.activations:
            index = task.switch()
        if task.dead:
            task.__dict__.pop("input", None)
            task.seen.clear()
        else:
            self._waiting.setdefault(index, []).append(task)
            self._spill.offload(task.activations)

    @contextmanager
    def loaded(self, task: BatchRun | None) -> Iterator[None]:
        """A context in which the tensors of a waiting task and its partner are on their device."""
        tasks = [] if task is None else list(filter(None, (task, task.partner)))
        for each in tasks:
            self._spill.reload(each.activations)
        try:
            yield
        finally:
            for each in tasks:
                self._spill.offload(each.activations)

    def within(
        self, pause_points: Sequence[nn.Module], paired: bool, watched: Collection[nn.Module]
    ) -> "SequentialPass":
        """A pass through replays of the block at the present pause point. The tasks of this pass go on waiting."""
        origins = [task for task in self.tasks() if task.partner or not paired]

        def forward(origin: BatchRun) -> None:
            task = current_task(replays=True)
            source = origin if task is not None and task.quantized else origin.partner
            assert source is not None
            source.call.run()

        inner = SequentialPass(
            self._lazy_weights, pause_points, origins, forward, self._spill, paired=paired, watched=watched
        )
        for task in inner._tasks:
            task.origin = origins[task.number]
        return inner

    def dense_outputs(self, block: nn.Module, of_partners: bool) -> dict[BatchRun, Tensor]:
        """For the tasks that wait before `block`, its main output with dense weights, kept within the memory budget.

        That is on each task's own input, or in the dense model. Partners then wait at the block's exit.
        """
        outputs = {}
        for task in list(self.tasks()):
            holder = task.partner if of_partners else task
            if holder is None:
                continue
            if holder.output is None and of_partners:
                self._waiting[self._cursor].remove(holder)
                with on_exit([block], self._leave):
                    self.resume(holder)
            elif holder.output is None:
                with self.loaded(task), task.activations:
                    task.output = next(float_tensors(task.call.run()), None)
            if holder.output is not None:
                outputs[task] = holder.output
        return outputs

    def _leave(self, _: nn.Module, __: Any, output: Any) -> None:
        task = current_task()
        assert task is not None
        task.output = next(float_tensors(output), None)
        self._pause(task, self._cursor)

    def _pause(self, task: BatchRun, index: int) -> None:
        assert task.parent is not None
        with self._outer_modes():
            task.parent.switch(index)

    def _advance(self) -> None:
        # A dense task goes before its partner, which takes its routing.
        for task in sorted(self._waiting.pop(self._cursor, []), key=lambda task: (task.number, task.quantized)):
            self.resume(task)
        self._lazy_weights.evict()

    @contextmanager
    def _outer_modes(self) -> Iterator[None]:
        """Grad mode and autocast belong to the thread, so a task that pauses sets aside what its model has set."""
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self._inference))
            stack.enter_context(torch.set_grad_enabled(self._grad))
            for arguments in self._autocasts:
                stack.enter_context(torch.autocast(*arguments))
            yield

    def _arrive(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        task, x = current_task(replays=True), first_tensor(args, kwargs)
        if task is None or task not in self._own or x is None:
            return
        if module in self._blocks:
            task.seen.clear()
        if module in self._watched:
            task.seen[module] = x
        if self._order.get(module, -1) > self._cursor:
            task.input = x
            if module in self._replayed:
                task.call = Replay(module, args, kwargs, self._uncopied, paused=True)
            self._pause(task, self._order[module])

    def _share_routing(self, _: nn.Module, args: Any, kwargs: Any) -> Any:
        """Both models send the same tokens to each expert, so that their inputs can be compared."""
        if (task := current_task(replays=True)) is None or task not in self._own:
            return None
        task.routing = tuple(args[1:]) or tuple(kwargs[k] for k in ("top_k_index", "top_k_weights") if k in kwargs)
        if task.partner is None or len(task.partner.routing) != 2 or len(args) not in (1, 3):
            return None
        task.routing = tuple(tensor.to(args[0].device) for tensor in task.partner.routing)
        return (args[0], *task.routing), {}
