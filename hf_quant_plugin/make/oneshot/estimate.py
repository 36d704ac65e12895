"""What a run will cost in memory, disk and time, from shapes and a moment's measurement of the device."""

import math
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import nn
from tqdm import tqdm

from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.errors import HfQuantError, OutputError
from hf_quant_plugin.make.algorithms.modifier import Cost
from hf_quant_plugin.make.algorithms.observers import observer_search
from hf_quant_plugin.make.calibration.inputs import Data
from hf_quant_plugin.make.calibration.passes.sensitivity import sensitivity_tokens
from hf_quant_plugin.make.data.batches import count_tokens, longest_row
from hf_quant_plugin.make.options import Options
from hf_quant_plugin.make.recipes.plan import Layer, Plan
from hf_quant_plugin.make.sequential.self_generated import ROWS_AT_ONCE
from hf_quant_plugin.modeling.blocks import ancestors, find_blocks
from hf_quant_plugin.modeling.embeddings import text_config
from hf_quant_plugin.nn.experts import SplitExperts
from hf_quant_plugin.utils.files import nearest_folder, work_folder
from hf_quant_plugin.utils.memory import default_budget, free_memory
from hf_quant_plugin.utils.ranks import own_device
from hf_quant_plugin.utils.wording import size_text

#: For configs, the tokenizer, the card and the file system's own overhead.
_SMALL_FILES = 32 << 20
#: For the temporaries of one batch, freed pages that the allocator still holds, and code that is not yet loaded.
_OVERHEAD = 80 << 20
#: For each weight of a table or a head that is solved in slices: itself, its codes and their temporaries.
_TALL_BYTES = 18
#: A row of images or audio counts as this many tokens.
_MEDIA_TOKENS = 512


@dataclass(frozen=True)
class Estimate:
    """For one process. Sizes of files are exact; memory and time are rough."""

    memory_bytes: int
    output_bytes: int
    #: The resume state and spilled activations, which lie beside the output until the run ends.
    scratch_bytes: int
    #: What is not yet in the Hub cache.
    download_bytes: int
    seconds: int
    device: str
    #: The step that holds the whole model in memory, if any, and what it takes.
    whole_model_step: str | None
    whole_model_bytes: int

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        why = f", since {self.whole_model_step} holds the whole model" if self.whole_model_step else ""
        download = f", and {size_text(self.download_bytes)} to download" if self.download_bytes else ""
        return (
            f"Memory: about {size_text(self.memory_bytes)} on {self.device}{why}.\n"
            f"Disk: {size_text(self.output_bytes)} of weights, up to {size_text(self.scratch_bytes)} more during "
            f"the run{download}.\nTime: about {tqdm.format_interval(self.seconds)} in one process."
        )

    def check(self, output: Path | None, cache: Path) -> None:
        """`cache` is where downloads go."""
        if self.whole_model_step and self.whole_model_bytes > (free := free_memory(torch.device(self.device))):
            raise HfQuantError(
                f"{self.whole_model_step[0].upper()}{self.whole_model_step[1:]} needs the whole model in memory, about "
                f"{size_text(self.whole_model_bytes)}, and {size_text(free)} is free. "
                + (_PASS_DATA if self.whole_model_step == _GENERATING else _USE_BLOCKS)
            )
        needs = [(cache, self.download_bytes)]
        if output is not None:
            done = sum(path.stat().st_size for path in work_folder(output).glob("journal/*.entries"))
            needs.append((output, self.output_bytes + max(self.scratch_bytes - done, 0) + _SMALL_FILES))
        disks: dict[int, int] = {}
        for place, size in needs:
            folder = nearest_folder(place)
            disks[folder.stat().st_dev] = needed = disks.get(folder.stat().st_dev, 0) + size
            if needed > (free := shutil.disk_usage(folder).free):
                raise OutputError(
                    f"The run needs {size_text(needed)} on the disk of {folder}, which has {size_text(free)} free. "
                    "Make room, or use another disk."
                )


_GENERATING = "self-written text"
_PASS_DATA = "Pass calibration data with --dataset (dataset=...), and one block at a time is enough."
_USE_BLOCKS = "The W4A16 preset and AWQModifier also choose scales, and hold one block at a time."


def estimate(
    source: CheckpointSource, model: Any, plan: Plan, data: Data, options: Options, output_bytes: int
) -> Estimate:
    """`model` is the dense meta model."""
    device, length = own_device(options.device), longest_row(model, options.length)
    tokens = options.rows * length if data.rows is None else sum(count_tokens(r) or _MEDIA_TOKENS for r in data.rows)
    shapes = _Shapes(model, plan, tokens, options.rows if data.rows is None else len(data.rows))
    budget = default_budget(device) if options.memory_budget is None else options.memory_budget
    activations = shapes.activation_bytes()
    whole = (
        {_GENERATING: shapes.generating_bytes(min(options.rows, ROWS_AT_ONCE) * length)} if data.rows is None else {}
    )
    whole |= {m.title: shapes.training_bytes() for m in plan.recipe.modifiers if m.needs.scope == "model"}
    step = max(whole, key=whole.__getitem__, default=None)
    working = max([shapes.block_bytes() + min(activations, budget) + _OVERHEAD, *whole.values()])
    host = psutil.Process().memory_info().rss + shapes.dense_bytes * (source.is_downloaded and source.is_pickled)
    flops, passes, calls = shapes.work(generates=data.rows is None)
    rates, fetched = _rates(device), sum(path.stat().st_size for path in source.folder.glob("*.safetensors"))
    return Estimate(
        memory_bytes=working + host * (device.type == "cpu"),
        output_bytes=output_bytes,
        scratch_bytes=sum(layer.nbytes for layer in plan.weights) + max(activations - budget, 0),
        download_bytes=0
        if source.is_downloaded
        else max((_quantized_bytes(source) or shapes.dense_bytes) - fetched, 0),
        seconds=max(round(flops / rates[0] + passes / rates[1] + calls / rates[2]), 1),
        device=str(device),
        whole_model_step=step,
        whole_model_bytes=whole[step] if step else 0,
    )


def _quantized_bytes(source: CheckpointSource) -> int:
    return sum(stored.nbytes for stored in (source.headers() or {}).values()) if source.is_quantized else 0


class _Shapes:
    """The factors here count the float32 copies and passes that the algorithms make."""

    def __init__(self, model: nn.Module, plan: Plan, tokens: int, rows: int) -> None:
        self.plan, self.tokens, self.config = plan, tokens, text_config(model)
        self.dense_bytes = sum(parameter.nbytes for parameter in model.parameters())
        self.count = sum(parameter.numel() for parameter in model.parameters())
        self.blocks = find_blocks(model)
        sizes = [sum(parameter.numel() for parameter in block.parameters()) for block in self.blocks.values()]
        self.largest_block = max(sizes, default=self.count)
        self.largest_tensor = max(parameter.numel() for parameter in model.parameters())
        self.hidden = getattr(self.config, "hidden_size", None) or min((w.shape[1] for w in plan.weights), default=0)
        chosen = getattr(self.config, "num_experts_per_tok", None) or getattr(self.config, "top_k_experts", None) or 2
        #: The share of the tokens that each expert sees.
        self.shares = {n: min(chosen / len(m), 1) for n, m in model.named_modules() if isinstance(m, SplitExperts)}
        idle = sum(p.numel() * (1 - s) for n, s in self.shares.items() for p in model.get_submodule(n).parameters())
        self.active = (sum(sizes) or self.count) - idle
        self.streams = 2 if plan.needs_dense_model else 1
        self.tuning = list(self._tuning_costs(rows, tokens / max(rows, 1)))

    def _share(self, layer: Layer) -> float:
        return next((self.shares[outer] for outer in ancestors(layer.name) if outer in self.shares), 1.0)

    def _tuning_costs(self, rows: int, length: float) -> Iterator[Cost]:
        """For each tuner and block. The pass adds three forward passes, the dense weights and one row's graph."""
        for modifier, layers in self.plan.tuners:
            by_block: dict[str, list[Layer]] = {}
            for layer in layers:
                if block := next((outer for outer in ancestors(layer.name) if outer in self.blocks), None):
                    by_block.setdefault(block, []).append(layer)
            for members in by_block.values():
                weights = sum(math.prod(layer.shape) for layer in members)
                active = sum(math.prod(layer.shape) * self._share(layer) for layer in members)
                graph = round(8 * length * sum(sum(layer.shape) * self._share(layer) for layer in members))
                own = modifier.tuning_cost(weights, active, rows, length)
                yield own._replace(memory=own.memory + 8 * weights + graph, flops=own.flops + 6 * active * self.tokens)

    def activation_bytes(self) -> int:
        """Of all batches, where they wait before the widest layer."""
        widest = max((layer.shape[1] * self._share(layer) for layer in self.plan.weights), default=self.hidden)
        return round(4 * self.streams * self.tokens * (widest + 4 * self.hidden))

    def _cost(self, layer: Layer) -> Cost:
        (rows, columns), tokens = layer.shape, self.tokens * self._share(layer)
        if not layer.linears:
            return Cost(_TALL_BYTES * rows * columns, elements=100 * rows * columns)
        cost = layer.modifier.cost(rows, columns, [member.shape[0] for member in layer.fused], tokens)
        if rows <= (part := layer.rows_at_once) or layer.fused[1:]:
            return cost
        drifts = 8 * (layer.modifier.needs.drift and not layer.tables)
        own = layer.modifier.cost(part, columns, [part], tokens).memory
        return cost._replace(memory=max((6 + drifts) * rows * columns + own, (_TALL_BYTES + drifts) * rows * columns))

    def _sensitivity_cost(self) -> Cost:
        """Two forward passes, a backward one with another, and the Hessians. One row's logits are held twice."""
        if self.plan.allocation is None:
            return Cost()
        tokens, rows = sensitivity_tokens(self.tokens), max(layer.shape[0] for layer in self.plan.weights)
        memory = 4 * (self.largest_block + self.largest_tensor) + 4 * 512 * (2 * rows + 40 * self.hidden)
        return Cost(
            memory, 10.0 * (self.active + self.largest_tensor) * tokens, calls=1e4 * len(self.plan.allocation.sets)
        )

    def block_bytes(self) -> int:
        # A model's first call takes whole blocks, and the head, of which a rotation makes further copies.
        head = 14 if self.plan.rotations else 6 if self.plan.needs_data else 0
        running = 4 * self.largest_block + head * self.largest_tensor
        costs = [*map(self._cost, self.plan.weights), *self.tuning, self._sensitivity_cost()]
        return max([running, 4 * self.largest_tensor, *(cost.memory for cost in costs)])

    def generating_bytes(self, tokens: int) -> int:
        heads = getattr(self.config, "num_attention_heads", 1)
        width = self.hidden * (getattr(self.config, "num_key_value_heads", None) or heads) // heads
        return self.dense_bytes + 2 * len(self.blocks) * width * tokens * self.dense_bytes // self.count

    def training_bytes(self) -> int:
        """The weights, their rounded copies, and what a step of 512 tokens keeps for the backward pass."""
        kept = sum(sum(layer.shape) * self._share(layer) for layer in self.plan.weights)
        return round(4 * (self.count + sum(n * k for n, k in (w.shape for w in self.plan.weights)) + 512 * kept))

    def work(self, generates: bool) -> tuple[float, float, float]:
        """Operations in matrix products, elements in other passes over tensors, and calls on small tensors."""
        flops = 2.0 * self.active * self.tokens * (self.streams * self.plan.needs_data + 2 * generates)
        costs = [Cost(flops=flops, elements=4.0 * self.count), *map(self._cost, self.plan.weights), *self.tuning]
        costs.append(self._sensitivity_cost())
        for layer in self.plan.weights:
            searches = observer_search(layer.scheme.weights) is not None
            costs.append(Cost(elements=(150 if searches else 20) * layer.shape[0] * layer.shape[1]))
        for selection in self.plan.selections:
            tokens = min(self.tokens, selection.smoothing.max_tokens or self.tokens)
            costs.append(Cost(flops=2.0 * self.active * tokens))
            costs.append(selection.modifier.smoothing_cost(self.active, self.count, self.hidden, tokens))
        return sum(c.flops for c in costs), sum(c.elements for c in costs), sum(c.calls for c in costs)


@cache
def _rates(device: torch.device) -> tuple[float, float, float]:
    """How much of each kind of `_Shapes.work` the device does in a second."""
    side = 512 if device.type == "cpu" else 4096
    square, wide, small = (torch.ones(shape, device=device) for shape in ((side, side), (16 * side, side), (1024,)))

    def best(operation: Callable[[], torch.Tensor], repeats: int = 1) -> float:
        times = []
        for _ in range(4):
            started = time.perf_counter()
            [operation() for _ in range(repeats)][-1].flatten()[0].item()
            times.append((time.perf_counter() - started) / repeats)
        return min(times)

    return 2 * side**3 / best(lambda: square @ square), wide.numel() / best(wide.abs), 1 / best(small.abs, 100)
