"""Finding the layers that an offline rotation changes, by the names that Llama and its relatives use.

The rotation pass later checks that the model's outputs did not change.
"""

from dataclasses import dataclass, field
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from hf_quant_plugin.errors import RecipeError
from hf_quant_plugin.make.algorithms.modifier import Modifier, Rotation
from hf_quant_plugin.modeling.blocks import find_blocks, find_towers
from hf_quant_plugin.modeling.layer_kinds import is_norm, is_reader

_WRITERS = ("o_proj", "down_proj")
#: Each norm of a block, with the part of the block whose layers read the norm's output.
_READERS = {"input_layernorm": "self_attn", "post_attention_layernorm": "mlp"}


@dataclass
class Rotated:
    """The layers that one modifier rotates."""

    modifier: Modifier
    #: The size of the diagonal blocks of the rotation of the residual stream.
    residual_size: int = 0
    #: The width of an attention head, within which the values are rotated.
    head_size: int = 0
    embedding: str | None = None
    #: The head ends up with other values than the embedding, so a tie is undone.
    head: str | None = None
    #: The layers that read each norm of the residual stream, by the norm's name.
    readers: dict[str, list[str]] = field(default_factory=dict)
    #: The layers that add their output to the residual stream.
    writers: list[str] = field(default_factory=list)
    #: The names of each block's value projection and output projection.
    values: list[tuple[str, str]] = field(default_factory=list)


def select_rotated(modifier: Modifier, rotation: Rotation, model: PreTrainedModel) -> Rotated:
    """The layers of a model that a rotation changes. A model that is not laid out like Llama is refused."""
    modules = dict(model.named_modules())
    towers = tuple(f"{name}." for name in find_towers(model))
    blocks = [name for name in find_blocks(model) if not name.startswith(towers)]

    def require(name: str) -> str:
        if name not in modules:
            raise RecipeError(
                f"{modifier.name} needs a model that is laid out like Llama, and {type(model).__name__} has no "
                f"{name}. Remove the modifier."
            )
        return name

    found = Rotated(modifier)
    require(blocks[0] if blocks else "blocks")
    if rotation.values:
        found.values = [(require(f"{b}.self_attn.v_proj"), require(f"{b}.self_attn.o_proj")) for b in blocks]
        found.head_size = modules[found.values[0][1]].in_features // model.config.get_text_config().num_attention_heads
        if uneven := [name for name, _ in found.values if modules[name].out_features % found.head_size]:
            raise RecipeError(f"{modifier.name}: {uneven[0]} has heads of another size than the first. Leave out R2.")
    if rotation.residual:
        if towers:
            raise RecipeError(f"{modifier.name}: R1 would leave {min(towers)[:-1]} unrotated. Use rotations: [R2].")
        prefix = "".join(f"{part}." for part in blocks[0].split(".")[:-2])
        found.embedding, found.head = require(f"{prefix}embed_tokens"), require("lm_head")
        width = modules[found.embedding].weight.shape[1]
        found.residual_size = rotation.block_size or width
        if width % found.residual_size:
            raise RecipeError(f"{modifier.name}: transform_block_size must divide the model's width, {width}.")
        found.readers[require(f"{prefix}norm")] = [found.head]
        for block in blocks:
            for norm, part in _READERS.items():
                layers = _layers(modules[require(f"{block}.{part}")], f"{block}.{part}")
                writers = [name for name in layers if name.endswith(_WRITERS)]
                readers = [name for name, layer in layers.items() if layer.weight.shape[1] == width]
                found.readers[require(f"{block}.{norm}")] = [name for name in readers if name not in writers]
                found.writers += writers
        for name in found.readers:
            require(name if is_norm(modules[name]) else f"{name}.weight")
    return found


def _layers(part: nn.Module, prefix: str) -> dict[str, Any]:
    """The Linears and routers in a part of a block, including those of its experts, by their full names."""
    return {name: m for name, m in part.named_modules(prefix=prefix) if is_reader(m) and "weight" in m._parameters}
