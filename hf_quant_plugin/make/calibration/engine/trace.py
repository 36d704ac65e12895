"""The trace: a forward pass on a few tokens that records the order of the layers, and which share an input."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from hf_quant_plugin.errors import DataError
from hf_quant_plugin.make.calibration.engine.model_errors import must_end_run
from hf_quant_plugin.make.data.batches import Batch, call, probes
from hf_quant_plugin.make.sequential.lazy_weights import LazyWeights, evicting
from hf_quant_plugin.make.sequential.replay import Replay, first_tensor, float_tensors, on_entry, on_exit
from hf_quant_plugin.modeling.blocks import find_blocks
from hf_quant_plugin.modeling.layer_kinds import is_norm, is_reader
from hf_quant_plugin.nn.experts import Expert, SplitExperts


@dataclass
class Trace:
    """What a forward pass on a few tokens has shown about a model."""

    #: The name of every module in the model.
    names: dict[nn.Module, str]
    blocks: set[nn.Module]
    #: The blocks and layers (Linears, routers, experts), in the order of their first calls.
    order: list[nn.Module] = field(default_factory=list)
    #: Each layer's site: the first layer in its block that got the very same input. Statistics are taken there.
    site: dict[nn.Module, nn.Module] = field(default_factory=dict)
    #: A call of each block and expert that was reached, and of the model.
    replays: dict[nn.Module, Replay] = field(default_factory=dict)
    #: For each layer outside the blocks whose input comes straight from a norm, that norm.
    fed_by: dict[nn.Module, nn.Module] = field(default_factory=dict)
    #: The largest magnitude that each layer put out.
    peaks: dict[nn.Module, float] = field(default_factory=dict)
    #: The small batches that were traced.
    probes: list[Batch] = field(default_factory=list)
    #: The model's main output for each probe.
    outputs: list[Tensor] = field(default_factory=list)
    #: The modules and configs by their ids. A `Replay` shares these with the recorded call, and copies the rest.
    uncopied: dict[int, Any] = field(default_factory=dict)

    @cached_property
    def positions(self) -> dict[nn.Module, int]:
        """The index of each module in `order`. It is cached, so it must not be read before the trace is complete."""
        return {module: index for index, module in enumerate(self.order)}

    def pause_points(self, wanted: Collection[nn.Module]) -> list[nn.Module]:
        """The pause points of a sequential pass: the `wanted` modules in call order, and the blocks before the last."""
        last = max((index for index, module in enumerate(self.order) if module in wanted), default=-1)
        return [module for module in self.order[: last + 1] if module in wanted or module in self.blocks]


def main_output(lazy_weights: LazyWeights, batch: Batch) -> Tensor:
    """The model's logits for a batch, or else the first float tensor in its output."""
    return next(float_tensors(call(lazy_weights.model, batch, lazy_weights.device)))


def trace_model(lazy_weights: LazyWeights, batches: Sequence[Batch]) -> Trace:
    """Run the model on a few tokens of each kind of batch, and return what that shows of its structure."""
    model = lazy_weights.model
    trace = Trace({module: name for name, module in model.named_modules()}, set(find_blocks(model).values()))
    trace.probes = probes(batches)
    trace.uncopied = {id(item): item for module in trace.names for item in (module, module.__dict__.get("config"))}
    for probe in trace.probes:
        recorder = _Recorder(trace)
        watched = [m for m in trace.names if is_reader(m) or is_norm(m) or m in trace.blocks or m is model]
        try:
            with (
                on_entry(watched, recorder.enter),
                on_exit(watched, recorder.leave),
                evicting(lazy_weights, trace.blocks),
            ):
                trace.outputs.append(main_output(lazy_weights, probe))
        except (TypeError, ValueError, RuntimeError, AttributeError, IndexError) as error:
            if must_end_run(error):
                raise
            raise DataError(
                f"{type(model).__name__} cannot run on a batch of {', '.join(probe)} ({error}). "
                "Give rows with the tensors that its forward needs, such as a processor returns."
            ) from error
        lazy_weights.evict()
        trace.order = _merge_orders(trace.order, list(recorder.order))
    return trace


def _merge_orders(known: list[nn.Module], new: list[nn.Module]) -> list[nn.Module]:
    """One call order that has the modules of both: each module that is only in `new` follows its predecessor there.

    So an image tower, which only some batches reach, goes before the text blocks.
    """
    after: dict[nn.Module | None, list[nn.Module]] = {module: [] for module in (None, *known)}
    followers = after[None]
    for module in new:
        if module in after:
            followers = after[module]
        else:
            followers.append(module)
    return [*after[None], *(module for anchor in known for module in (anchor, *after[anchor]))]


class _Recorder:
    """The forward hooks that fill in a `Trace` during one probe."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.uncopied = trace.uncopied
        self.order: dict[nn.Module, None] = {}
        #: Each input seen in this block with the first layer that got it. Holding the tensor keeps its address unique.
        self.inputs: dict[Any, tuple[nn.Module, Tensor]] = {}
        self.last_norm: tuple[nn.Module, Tensor] | None = None

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        """A forward pre-hook that records a module's place in the call order, its site and, for a block, its call."""
        trace = self.trace
        x = first_tensor(args, kwargs)
        is_model = trace.names[module] == ""
        if (module in trace.blocks or is_model) and module not in trace.replays:
            trace.replays[module] = Replay(module, args, kwargs, self.uncopied)
        if module in trace.blocks:
            self.inputs.clear()
        if module in self.order or x is None or is_model or is_norm(module):
            return
        self.order[module] = None
        if module in trace.blocks:
            return
        key = (x.data_ptr(), x.shape, x.stride(), x._version)
        trace.site.setdefault(module, self.inputs.setdefault(key, (module, x))[0])
        if self.last_norm is not None and self.last_norm[1].data_ptr() == x.data_ptr():
            trace.fed_by[module] = self.last_norm[0]
        if isinstance(module, SplitExperts):
            self._list_experts(module, x)

    def _list_experts(self, experts: SplitExperts, x: Tensor) -> None:
        """Record the layers of every expert in an experts module, and give each expert a replay on some tokens of `x`.

        A few tokens reach only some experts, so all are listed from their structure.
        """
        tokens = x.flatten(0, -2)
        replay = Replay(experts, (tokens[tokens.ne(0).any(-1)][:32],), {}, self.uncopied)
        for expert in (child for child in experts.children() if isinstance(child, Expert)):
            self.trace.replays.setdefault(expert, replay.of(expert))
            leaves = [leaf for leaf in ("gate_proj", "up_proj", "down_proj") if hasattr(expert, leaf)]
            *first, down = map(expert.get_submodule, leaves)
            for layer in (*first, down):
                self.order[layer] = None
                self.trace.site[layer] = layer if layer is down else first[0]

    def leave(self, module: nn.Module, _: Any, output: Any) -> None:
        """A forward hook that records a norm's output and a layer's largest output, and forgets a finished block."""
        if module in self.trace.blocks:
            self.inputs.clear()
            self.last_norm = None
        elif isinstance(output, Tensor) and output.numel():
            if is_norm(module):
                self.last_norm = (module, output)
            elif is_reader(module):
                self.trace.peaks[module] = max(self.trace.peaks.get(module, 0.0), output.abs().max().item())
