"""The interface of a runtime: a program that is to run a quantized model.

A runtime that loads checkpoint folders is a `Server`. One that reads a file of its own is a `Runtime` with a
`file_format`. Code outside this package gets either from `table.py`, and knows no runtime by name.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch
from transformers import PreTrainedModel

from hf_quant_plugin.errors import RecipeError
from hf_quant_plugin.formats.compressed_tensors import CompressedConfig
from hf_quant_plugin.formats.scheme import QuantArgs, Scheme
from hf_quant_plugin.formats.storage import stored_bytes
from hf_quant_plugin.write.runtimes.file_format import FileFormat
from hf_quant_plugin.write.runtimes.served_layers import ServedLayer, fused_modules

#: How a weight is used: in a Linear (which the head is too), in a routed expert, or as an embedding table.
Role = Literal["linear", "expert", "table"]


def integers(bits: int, group_size: int | None, symmetric: bool = True) -> QuantArgs:
    """An integer grid for weights. A group size of None means one scale per row."""
    strategy: Literal["group", "channel"] = "group" if group_size else "channel"
    return QuantArgs(num_bits=bits, symmetric=symmetric, group_size=group_size, strategy=strategy)


def named_grids(*names: str) -> list[QuantArgs]:
    """llama.cpp's grids of these names, such as Q4_K."""
    return [QuantArgs.model_validate({"type": name}) for name in names]


@dataclass(frozen=True)
class PlannedModel:
    """What a runtime may ask about a model before it is quantized. Each function takes time, and reads no weights."""

    #: Returns the packed model on the meta device, and the config that will be saved.
    packed: Callable[[], tuple[PreTrainedModel, CompressedConfig | None]]
    #: Returns the size of the weight files, and raises if they cannot be written.
    file_bytes: Callable[[], int]
    #: Whether a size target chose the schemes or an embedding is packed. Fewer programs read such a model.
    is_unusual: bool


@dataclass
class Verdict(ABC):
    """A server's answer on whether it loads a checkpoint. The dry run shows the fields as JSON."""

    #: The reasons why the server would refuse or misread the checkpoint.
    problems: list[str] = field(default_factory=list)
    #: What a user should know although the checkpoint loads.
    cautions: list[str] = field(default_factory=list)

    @abstractmethod
    def lines(self) -> list[str]:
        """The verdict as a headline that names the server, followed by the problems or the cautions."""


class PresetRules:
    """The ways in which a preset adapts to a model, so that a runtime loads the result. This base adapts nothing."""

    #: The name of the runtime whose rules these are, for messages.
    title = "the runtime"

    def is_always_dense(self, name: str) -> bool:
        """Whether the runtime loads the Linear of this name only dense, in any scheme."""
        return False

    def with_format(self, scheme: Scheme, routed: bool) -> Scheme:
        """The scheme in the storage format to use if the recipe names none. `routed` says that it covers experts."""
        return scheme

    def required_group_size(self, scheme: Scheme) -> tuple[int, str] | None:
        """The one group size that the runtime takes for a scheme, and the reason. None leaves the size free."""
        return None

    def takes_experts(self, scheme: Scheme, experts: Sequence[ServedLayer], model_type: str) -> bool:
        """Whether the runtime runs these routed experts in a scheme that quantizes their inputs."""
        return True

    def reason_to_stay_dense(self, module: Sequence[ServedLayer], model_type: str) -> str | None:
        """Why the layers of one fused module must all stay dense, or None if they can keep their schemes."""
        return None


class Runtime(ABC):
    """All that the plugin knows of a program that runs quantized models."""

    #: The runtime's key in the table, which is the value of `--runtime`.
    name: str
    #: The runtime's name in messages and on cards.
    title: str
    #: The kind of file that the runtime reads. It is None if the runtime loads the checkpoint folder.
    file_format: FileFormat | None = None
    preset_rules: PresetRules = PresetRules()
    #: If set, presets get this group size instead of the largest that fits.
    preset_group_size: int | None = None
    #: If set, presets pack the embedding and the head with these bits, unless the user gives others.
    preset_embedding_bits: int | None = None
    #: Whether a packed head must be stored apart from the embedding that it is tied to.
    stores_head_apart = False
    #: Whether the runtime rescales an adapter for folded scales as it loads it. A size target then always folds.
    rescales_adapters = False
    #: Whether a plan should mention that a large dense embedding can be packed.
    suggests_packed_embeddings = False

    @property
    def changes_presets(self) -> bool:
        """Whether a preset gives other schemes for this runtime than its name says."""
        return self.preset_group_size is not None or self.preset_embedding_bits is not None

    @abstractmethod
    def candidate_grids(self, role: Role, columns: int) -> list[QuantArgs]:
        """The grids that the runtime runs well for a weight with this role and so many inputs."""

    def grids(self, role: Role, columns: int) -> list[QuantArgs]:
        """The grids among which a size target or `embedding_bits` chooses: those whose groups divide `columns`."""
        return [args for args in self.candidate_grids(role, columns) if columns % (args.group_size or 1) == 0]

    def column_runs(self, model: PreTrainedModel) -> dict[str, int]:
        """For each Linear whose columns the runtime reorders, how many stay together. Its grid must fit that number."""
        return {}

    def weight_bytes(self, args: QuantArgs, rows: int, columns: int, dtype: torch.dtype) -> int:
        """The bytes that a weight takes in what the runtime reads. `dtype` is the model's."""
        return stored_bytes(Scheme(weights=args), rows, columns, dtype)

    def layers_sharing_a_scheme(self, layers: Sequence[ServedLayer], model_type: str) -> list[list[ServedLayer]]:
        """The layers in sets, each of which must have one scheme.

        By default each Linear is alone. A block's experts form two sets: their down projections, and their others.
        """
        sets = []
        for module in fused_modules(layers, model_type):
            if module[0].routed:
                sets.append([layer for layer in module if not layer.is_down])
                sets.append([layer for layer in module if layer.is_down])
            else:
                sets += [[layer] for layer in module]
        return [members for members in sets if members]

    def takes_layers(self, members: Sequence[ServedLayer], model_type: str) -> bool:
        """Whether the runtime loads a set from `layers_sharing_a_scheme`, given the shapes and the scheme in it."""
        return True

    def dense_embeddings(self, tables: Sequence[str], head: str | None, model_type: str) -> list[str]:
        """The names of those token tables, and of the head, that the runtime loads only dense."""
        return []

    def check(self, planned: PlannedModel) -> list[str]:
        """Raise if the runtime could not run the planned model, and otherwise return notes for the user."""
        planned.file_bytes()
        return []


class Server(Runtime):
    """A runtime that loads a compressed-tensors folder as it is. Cards and dry runs give every server's verdict."""

    #: The card's sentence on what the verdict rests on.
    how_checked: str

    @abstractmethod
    def verdict(self, model: PreTrainedModel, config: CompressedConfig | None) -> Verdict:
        """The verdict on a checkpoint, from its saved `config` and its model, which may be on the meta device."""

    @abstractmethod
    def command(self, name: str, trust_remote_code: bool) -> list[str]:
        """The words of the command that serves the model of this name."""

    def conversion_warning(self, model: PreTrainedModel, config: CompressedConfig) -> str | None:
        """What the server would get wrong in a checkpoint that was converted from another tool's format, if any."""
        if problems := self.verdict(model, config).problems:
            return f"{self.title} would refuse or misread the result. {' '.join(problems)}"
        return None

    def check(self, planned: PlannedModel) -> list[str]:
        """Raise a RecipeError if the verdict on the planned model has a problem."""
        if problems := self.verdict(*planned.packed()).problems:
            raise RecipeError(f"{self.title} could not load the result. {' '.join(problems)} Or leave out --runtime.")
        return []
