"""Linear layers as a runtime sees them, and the modules into which runtimes fuse them."""

from collections.abc import Sequence
from dataclasses import dataclass

from hf_quant_plugin.formats.scheme import Scheme
from hf_quant_plugin.modeling.expert_names import experts_of
from hf_quant_plugin.modeling.fused import fused_sets


@dataclass(frozen=True)
class ServedLayer:
    """The name, the shape and the scheme of a Linear, which is all that a runtime's rules look at."""

    name: str
    rows: int
    columns: int
    #: The scheme is None if the layer is dense.
    scheme: Scheme | None
    is_head: bool = False

    @property
    def leaf(self) -> str:
        """The last part of the layer's name, such as `q_proj`."""
        return self.name.rpartition(".")[2]

    @property
    def routed(self) -> bool:
        """Whether the layer is a projection of a routed expert."""
        return experts_of(self.name) is not None

    @property
    def is_down(self) -> bool:
        """Whether the layer is the down projection of an MLP or of an expert."""
        return self.leaf in ("down_proj", "w2")


def fused_modules(layers: Sequence[ServedLayer], model_type: str) -> list[list[ServedLayer]]:
    """The layers, grouped into the modules that a runtime makes of them.

    A module is a set of fused projections in row order, all the experts of a block, or a single Linear.
    """
    single = {layer.name: layer for layer in layers if not layer.routed}
    fused = [[single.pop(name) for name in names] for names in fused_sets(single, model_type)]
    experts: dict[str, list[ServedLayer]] = {}
    for layer in layers:
        if holder := experts_of(layer.name):
            experts.setdefault(holder, []).append(layer)
    return [*fused, *experts.values(), *([layer] for layer in single.values())]
