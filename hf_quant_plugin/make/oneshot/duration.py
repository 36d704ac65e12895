"""How long a run will take, from its counted work and a moment's timing of the device."""

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch

from hf_quant_plugin.kernels.devices import device_for
from hf_quant_plugin.kernels.devices.choice import Choice
from hf_quant_plugin.make.algorithms.modifier import Cost
from hf_quant_plugin.make.oneshot.cost_model import CostModel

#: A run that is expected to take more seconds than this names a quicker way.
_LONG_RUN = 600
#: The gain over float32 on a CPU that has int8 as its fast precision, which only some of the products can use.
_INT8_GAIN = 1.2
#: The bytes that are read, hashed or written in a second, which depends little on the device.
_FILE_BYTES = 1e9


@dataclass(frozen=True)
class Duration:
    """The time that a run is expected to take."""

    #: The seconds of each step, by its name in `progress.step`.
    steps: dict[str, float]
    #: The seconds that rounding to nearest would take instead, or None if the run does no more than that.
    quick_seconds: float | None
    device: str

    @property
    def seconds(self) -> int:
        """The time of the whole run."""
        return max(round(sum(self.steps.values())), 1)

    def __str__(self) -> str:
        text = f"Time: about {_time_text(self.seconds)} on {self.device}."
        if self.seconds > _LONG_RUN and self.quick_seconds is not None:
            text += (
                f' A preset with --method rtn (method="rtn") takes about {_time_text(self.quick_seconds)}, and gives a '
                "less accurate model."
            )
        return text


def _time_text(seconds: float) -> str:
    if seconds < 90:
        count = max(round(seconds), 1)
        return f"{count} second{'' if count == 1 else 's'}"
    return f"{seconds / 60:.0f} minutes" if seconds < 90 * 60 else f"{seconds / 3600:.1f} hours"


def expected_duration(
    costs: CostModel, choice: Choice, ranks: int = 1, last_steps: Mapping[str, list[Cost]] | None = None
) -> Duration:
    """The time of a run on `ranks` processes, after which the first one does the work of `last_steps`."""
    rates = _rates(choice.device)
    steps = {name: rates.seconds(work) / ranks for name, work in costs.work().items()}
    last = {name: rates.seconds(work) for name, work in (last_steps or {}).items()}
    quick_seconds = rates.seconds([costs.rounding_cost()]) + sum(last.values())
    return Duration(steps | last, quick_seconds if costs.plan.needs_data else None, str(choice))


class _Rates(NamedTuple):
    """How much of each kind of work in a `Cost` a device does in a second."""

    flops: float
    fast_flops: float
    elements: float
    calls: float
    file_bytes: float

    def seconds(self, costs: Iterable[Cost]) -> float:
        """The time that all of these costs take."""
        return sum(getattr(cost, kind) / rate for cost in costs for kind, rate in self._asdict().items())


@cache
def _rates(device: torch.device) -> _Rates:
    """The device's rates, from a moment's timing."""
    side = 1024 if device.type == "cpu" else 4096
    square = torch.ones(side, side, dtype=torch.float32, device=device)
    wide, small = square.new_ones(4 * side, side), square.new_ones(1024)
    flops = fast_flops = 2 * side**3 / _seconds_of(lambda: square @ square)
    if (precision := device_for(device).fast_precision) == "bfloat16":
        short = square.bfloat16()
        fast_flops = 2 * side**3 / _seconds_of(lambda: (square.bfloat16() @ short).float())
    elif precision == "int8":
        fast_flops *= _INT8_GAIN
    elements = wide.numel() / _seconds_of(wide.abs_)
    return _Rates(flops, fast_flops, elements, 1 / _seconds_of(small.abs), _FILE_BYTES)


def _seconds_of(operation: Callable[[], torch.Tensor]) -> float:
    """The mean time of one call of an operation, over a twentieth of a second.

    The mean, unlike the best time, takes account of other work on the machine.
    """
    operation().flatten()[0].item()
    started, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < 0.05:
        # Reading a value waits for the device to finish.
        operation().flatten()[0].item()
        calls += 1
    return elapsed / max(calls, 1)
