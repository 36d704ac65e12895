"""The names that the experts of a mixture have in models and checkpoints. No other module matches these names.

Experts are stored in one of two ways. Split experts have a Linear each: `mlp.experts.3.up_proj.weight`. Fused experts
share one 3-D tensor for a projection, which is also called a stack: `mlp.experts.gate_up_proj`.
"""

import re
from typing import NamedTuple

#: The name of each fused tensor, and the projections whose rows it holds, in order.
FUSED_PROJECTIONS = {"gate_up_proj": ("gate_proj", "up_proj"), "up_proj": ("up_proj",), "down_proj": ("down_proj",)}
#: The recipe target that matches every projection of every routed expert.
ALL_EXPERTS_TARGET = r"re:.*experts\.\d+\.\w+$"

_ROUTED_PROJECTION = re.compile(r"(.*experts)\.\d+\.\w+")
_SPLIT_TENSOR = re.compile(r"(.+)\.(\d+)\.(gate_proj|up_proj|down_proj)\.(weight|bias)")
_FUSED_TENSOR = re.compile(r"(.*experts\.(?:gate_up|up|down)_proj)(?:_(\w+))?")


class ExpertTensor(NamedTuple):
    """The parts of the name of a split expert's tensor, such as `mlp.experts`, `3`, `up_proj` and `weight`."""

    experts: str
    number: str
    projection: str
    leaf: str


def parse_split_tensor(name: str) -> ExpertTensor | None:
    """The parts of a tensor's name if it has the form of a split expert's weight or bias, and otherwise None."""
    match = _SPLIT_TENSOR.fullmatch(name)
    return ExpertTensor(*match.groups()) if match else None


def parse_fused_tensor(name: str) -> tuple[str, str] | None:
    """The stack of experts that a tensor belongs to, and the tensor's role in it. Other tensors give None.

    `mlp.experts.down_proj_scales` has the role `scales` in `mlp.experts.down_proj`. The stack's own role is `weight`.
    """
    match = _FUSED_TENSOR.fullmatch(name)
    return (match[1], match[2] or "weight") if match else None


def fused_tensor_name(stack: str, role: str) -> str:
    """The name of the tensor that has this role in a stack of experts: the inverse of `parse_fused_tensor`."""
    return stack if role == "weight" else f"{stack}_{role}"


def experts_of(name: str) -> str | None:
    """The name of the module that holds all the experts, given a routed expert's projection. Other layers give None."""
    match = _ROUTED_PROJECTION.fullmatch(name)
    return match[1] if match else None


def target_for_all_experts(name: str) -> str:
    """A recipe target for a layer which, if the layer is a routed expert's projection, covers that of all experts."""
    experts = experts_of(name)
    if experts is None:
        return name
    projection = name.rpartition(".")[2]
    return rf"re:{re.escape(experts)}\.\d+\.{projection}$"


def is_list_of_experts(name: str) -> bool:
    """Whether a module list or dictionary of this name holds experts."""
    return name.endswith("experts")


def is_inside_experts(name: str) -> bool:
    """Whether a layer lies anywhere under a module called `experts`, and so gets only the tokens routed to it."""
    return ".experts." in name


def mentions_experts(text: str) -> bool:
    """Whether a name or a pattern has to do with experts of any kind, routed or shared."""
    return "experts" in text


def is_pattern_of_split_experts(pattern: str) -> bool:
    """Whether a source pattern of one of transformers' weight converters matches the tensors of split experts."""
    return "experts.*" in pattern
