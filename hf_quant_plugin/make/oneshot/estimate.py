"""Estimating the memory, disk and time of a run, from the layers' shapes and a moment's timing of the device."""

import shutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.errors import HfQuantError, OutputError
from hf_quant_plugin.kernels.devices import device_for
from hf_quant_plugin.kernels.devices.base import grids_of
from hf_quant_plugin.kernels.devices.choice import Choice, for_calibration
from hf_quant_plugin.make.algorithms.modifier import Cost
from hf_quant_plugin.make.oneshot.cost_model import CostModel
from hf_quant_plugin.make.oneshot.duration import Duration, expected_duration
from hf_quant_plugin.make.options import Options
from hf_quant_plugin.utils.files import nearest_folder, work_folder
from hf_quant_plugin.utils.ranks import world_size
from hf_quant_plugin.utils.wording import size_text
from hf_quant_plugin.write.runtimes.table import get_runtime

#: The bytes on disk for the configs, the tokenizer, the card and the file system's own overhead.
_SMALL_FILES = 32 << 20
#: The bytes of memory for one batch's temporaries, freed pages that the allocator holds, and code not yet loaded.
_OVERHEAD = 80 << 20
#: The same on a GPU, whose batches are larger, and whose libraries take work space.
_GPU_OVERHEAD = 512 << 20

#: The name, in messages, of the step in which the model writes its own calibration text.
_GENERATING = "self-written text"
_PASS_DATA = "Pass --tokenizer (tokenizer=...) or --dataset (dataset=...), and one block at a time is enough."
_USE_BLOCKS = "--method realign and --method awq, on a preset, also choose scales and hold one block at a time."


@dataclass(frozen=True)
class Estimate:
    """What a run will cost. The sizes of files are exact, but memory and time are rough."""

    memory_bytes: int
    output_bytes: int
    #: The size of the resume state and the spilled activations, which lie beside the output until the run ends.
    scratch_bytes: int
    #: The size of the weights that are not in the Hub cache yet.
    download_bytes: int
    duration: Duration
    device: str
    #: The name of the step that holds the whole model in memory, if there is one, and the memory that it takes.
    whole_model_step: str | None
    whole_model_bytes: int

    def to_dict(self) -> dict[str, Any]:
        """The estimate as `--dry-run --json` shows it."""
        fields = {name: value for name, value in vars(self).items() if name != "duration"}
        return {**fields, "seconds": self.duration.seconds}

    def __str__(self) -> str:
        why = f", since {self.whole_model_step} holds the whole model" if self.whole_model_step else ""
        download = f", and {size_text(self.download_bytes)} to download" if self.download_bytes else ""
        return (
            f"Memory: about {size_text(self.memory_bytes)} on {self.device}{why}.\n"
            f"Disk: {size_text(self.output_bytes)} of weights, up to {size_text(self.scratch_bytes)} more during "
            f"the run{download}.\n{self.duration}"
        )

    def check(self, output: Path | None, cache: Path) -> None:
        """Raise if the run cannot fit in memory or on disk. `cache` is the folder to which downloads go."""
        self._check_memory()
        self._check_disks(output, cache)

    def _check_memory(self) -> None:
        step = self.whole_model_step
        if step and self.whole_model_bytes > (free := device_for(torch.device(self.device)).free_memory()):
            remedy = _PASS_DATA if step == _GENERATING else _USE_BLOCKS
            raise HfQuantError(
                f"{step[0].upper()}{step[1:]} needs the whole model in memory, about "
                f"{size_text(self.whole_model_bytes)}, and {size_text(free)} is free. {remedy}"
            )

    def _check_disks(self, output: Path | None, cache: Path) -> None:
        needs = [(cache, self.download_bytes)]
        if output is not None:
            resume_bytes = sum(path.stat().st_size for path in work_folder(output).glob("journal/*.entries"))
            needs.append((output, self.output_bytes + max(self.scratch_bytes - resume_bytes, 0) + _SMALL_FILES))
        needed_by_disk: Counter[int] = Counter()
        for place, size in needs:
            folder = nearest_folder(place)
            disk = folder.stat().st_dev
            needed_by_disk[disk] += size
            if needed_by_disk[disk] > (free := shutil.disk_usage(folder).free):
                raise OutputError(
                    f"The run needs {size_text(needed_by_disk[disk])} on the disk of {folder}, which has "
                    f"{size_text(free)} free. Make room, or use another disk."
                )


def _whole_model_steps(costs: CostModel) -> dict[str, int]:
    """The bytes that each step needs which holds the whole model in memory, by the step's name."""
    steps = {_GENERATING: costs.generating_bytes()} if costs.generates else {}
    for modifier in costs.plan.recipe.modifiers:
        if modifier.needs.scope == "model":
            steps[modifier.title] = costs.training_bytes()
    return steps


def choose_device(costs: CostModel, options: Options, in_memory: torch.nn.Module | None = None) -> Choice:
    """The device of a run: the one that the options name, or the fastest one that can hold its largest step."""
    grids = [*grids_of({layer.scheme for layer in costs.plan.weights}), costs.plan.kv_cache_scheme]
    needed = max([costs.block_bytes(), *_whole_model_steps(costs).values()]) + _GPU_OVERHEAD
    return for_calibration(options.device, grids, needed, in_memory)


def estimate(
    source: CheckpointSource, costs: CostModel, options: Options, output_bytes: int, measures: bool
) -> Estimate:
    """The estimate for running a plan on a checkpoint. `measures` says that the result is measured against its base."""
    choice, plan = choose_device(costs, options), costs.plan
    device = choice.device
    whole_model_steps = _whole_model_steps(costs)
    largest_step = max(whole_model_steps, key=whole_model_steps.__getitem__, default=None)

    budget = device_for(device).activation_budget() if options.memory_budget is None else options.memory_budget
    activations = costs.activation_bytes()
    memory = max([costs.block_bytes() + min(activations, budget) + _OVERHEAD, *whole_model_steps.values()])
    if device_for(device).is_host:
        memory += psutil.Process().memory_info().rss
        if source.is_downloaded and source.is_pickled:
            memory += costs.dense_bytes
    last_steps = {"writing": [costs.writing_cost()]}
    if measures:
        last_steps["measuring"] = costs.evaluation_costs()
    if get_runtime(options.runtime).file_format is not None:
        last_steps["exporting"] = [Cost(file_bytes=10.0 * output_bytes)]
    return Estimate(
        memory_bytes=memory,
        output_bytes=output_bytes,
        scratch_bytes=sum(layer.nbytes for layer in plan.weights) + max(activations - budget, 0),
        download_bytes=_bytes_to_download(source, costs.dense_bytes),
        duration=expected_duration(costs, choice, world_size(), last_steps),
        device=str(device),
        whole_model_step=largest_step,
        whole_model_bytes=whole_model_steps[largest_step] if largest_step else 0,
    )


def _bytes_to_download(source: CheckpointSource, dense_bytes: int) -> int:
    """The size of those weights of a checkpoint that are not in the Hub cache yet."""
    if source.is_downloaded:
        return 0
    total = dense_bytes
    if source.is_quantized and (headers := source.headers()):
        total = sum(stored.nbytes for stored in headers.values())
    fetched = sum(path.stat().st_size for path in source.folder.glob("*.safetensors"))
    return max(total - fetched, 0)
