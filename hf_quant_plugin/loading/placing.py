"""Matching a quantized checkpoint's tensors with a model's modules, by the headers of its files alone."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightTransform

from hf_quant_plugin.checkpoint import checks
from hf_quant_plugin.checkpoint.readers.compressed_tensors import CompressedTensors, read_kv_scales
from hf_quant_plugin.checkpoint.readers.gptq import GptqReader
from hf_quant_plugin.checkpoint.readers.protocol import FormatReader, StoredLayer
from hf_quant_plugin.checkpoint.readers.registry import Settings, open_reader
from hf_quant_plugin.checkpoint.tensors import Stored
from hf_quant_plugin.errors import CheckpointError
from hf_quant_plugin.formats.scheme import Scheme
from hf_quant_plugin.formats.targets import Matcher, class_names
from hf_quant_plugin.loading.new_heads import is_in_new_head
from hf_quant_plugin.modeling.names import MemoryNames, with_server_names
from hf_quant_plugin.modeling.ties import declared_ties, tied_layers
from hf_quant_plugin.nn.embedding import is_table, table_scheme
from hf_quant_plugin.nn.experts import is_fused_experts, split_experts
from hf_quant_plugin.nn.linear import is_conv1d, is_packable
from hf_quant_plugin.nn.ops import dense_weight
from hf_quant_plugin.nn.quantized_cache import attention_modules, kv_heads

_IN_A_BLOCK = re.compile(r"(^|\.)\d+\.")


@dataclass
class Placement:
    """Where each tensor of a quantized checkpoint goes in a model: into a packed layer, a Parameter or the cache."""

    reader: FormatReader
    #: The mapping from stored keys to the names that the dense model has.
    names: MemoryNames
    #: The layers to keep packed, by their names in the model. Tied layers may share one StoredLayer.
    layers: dict[str, StoredLayer] = field(default_factory=dict)
    #: The tensors that are not packed, under keys that transformers can resolve.
    dense: dict[str, Stored] = field(default_factory=dict)
    #: The quantized modules that no packed layer can stand for, and whose weights are in `dense`.
    expanded: list[str] = field(default_factory=list)
    #: The checked scales of each attention module whose keys and values are rounded.
    kv_scales: dict[str, dict[str, Tensor]] = field(default_factory=dict)


def _is_saved_from_same_class(model: PreTrainedModel) -> bool:
    """Whether the checkpoint was saved from the model's class. Another class may lack a head, or add one."""
    return type(model).__name__ in (model.config.architectures or ())


def must_be_stored(model: PreTrainedModel, name: str, new_heads: bool = True) -> bool:
    """Whether it is an error if the checkpoint lacks the model's tensor `name`.

    If `new_heads` is true, a model of another class than the checkpoint's may add layers outside the blocks.
    """
    if any(re.search(pattern, name) for pattern in model._keys_to_ignore_on_load_missing or ()):
        return False
    if not new_heads or _is_saved_from_same_class(model) or _IN_A_BLOCK.search(name):
        return True
    return not is_in_new_head(model, name)


def _expand(layer: StoredLayer, columns: int) -> Tensor:
    """The dense `[N, columns]` weight that a stored layer stands for."""
    return dense_weight(*layer.read(), columns)


class _Placer:
    """The builder of a Placement, which is given the checkpoint's modules one at a time."""

    def __init__(self, model: PreTrainedModel, reader: FormatReader, names: MemoryNames) -> None:
        self.model = model
        self.reader = reader
        self.names = names
        self.config = reader.config
        self.result = Placement(reader, names, dense=dict(reader.dense))
        #: For each stored Linear of an expert that is not fused on loading, its name in the model.
        self.split_expert_names = self._split_experts()
        self.modules = dict(model.named_modules(remove_duplicate=False))

    def _split_experts(self) -> dict[str, str]:
        """Split the model's fused experts where they are quantized, or stored in a way that transformers cannot fuse.

        The result maps the stored name of each of their Linear layers to its name in the model.
        """
        fused = {name for name, module in self.model.named_modules() if is_fused_experts(module)}
        if not fused:
            return {}
        dense = [key.removesuffix(".weight") for key in self.reader.dense if key.endswith(".weight")]
        homes = {module: self.names.of_expert(module) for module in [*self.reader.quantized, *dense]}
        found = {module: home for module, home in homes.items() if home is not None and home[0] in fused}
        apart = {
            experts
            for module, (experts, _) in found.items()
            if module in self.reader.quantized or self.names.of(f"{module}.weight")[0] is None
        }
        for pair in declared_ties(self.model).items():
            owners = {name.rpartition(".")[0] for name in pair}
            if owners & apart:
                apart |= owners
        split_experts(self.model, apart)
        return {module: name for module, (experts, name) in found.items() if experts in apart}

    def _schemes_for(self, stored: str, name: str, classes: Sequence[str]) -> tuple[Scheme | None, Scheme | None]:
        """The scheme that the config gives a layer by its stored name, and the one by any name that it may have had.

        A writer may have named its targets as they were in memory, with or without the base model's prefix.
        """
        prefix = self.model.base_model_prefix
        names = [stored, name, f"{prefix}.{name}", f"{prefix}.{stored}"]
        return self.config.scheme_for([stored], classes), self.config.scheme_for(names, classes)

    def place_dense(self) -> None:
        """Rename the dense tensors of split experts, and raise for a dense weight that the config says is quantized."""
        for key in self.reader.dense:
            module, _, leaf = key.rpartition(".")
            if module in self.split_expert_names:
                if key in self.result.dense:  # A bias of zeros has been dropped.
                    self.result.dense[f"{self.split_expert_names[module]}.{leaf}"] = self.result.dense.pop(key)
                continue
            held, converted = self.names.of(key)
            name = (held or "").removesuffix(".weight")
            if leaf == "weight" and not converted and name in self.modules and is_packable(self.modules[name]):
                classes = class_names(self.modules[name])
                by_disk, by_any = self._schemes_for(module, name, classes)
                by_server = self.config.scheme_for(with_server_names([module]), classes)
                if by_disk and by_any and by_server and self.config.ignore_is_complete:
                    raise self._unquantized_error(module, by_disk, f"{key} holds floats, although")

    def _unquantized_error(self, module: str, scheme: Scheme, because: str) -> CheckpointError:
        """The error for a layer that the config targets, but whose quantization tensors are not stored."""
        first, *others = (f"{module}.{leaf}" for leaf in self.reader.missing(scheme))
        along = f" (as is {', '.join(others)})" if others else ""
        return checks.fault(first, f"is missing{along}: {because} the config targets that layer and does not ignore it")

    def place_quantized(self, stored: str, found: Mapping[str, Stored]) -> None:
        """Place one quantized module: as a packed layer if one can stand for it, and else as an expanded weight.

        `stored` is the module's name in the checkpoint, and `found` holds its tensors by their last names, such as
        `weight_scale`.
        """
        # A few architectures store a Linear's weight under the module's own name.
        key = f"{stored}.weight"
        if self.names.of(key)[0] is None and self.names.of(stored)[0]:
            key = stored
        held, converted = self.names.of(key, convert=not self.config.module_layout)
        if (codes := found.get("weight_packed") or found.get("weight")) and len(codes.shape) == 3 and held:
            self._expand_stacked(stored, key, found)
            return
        if stored in self.split_expert_names:
            held = f"{self.split_expert_names[stored]}.weight"
            converted = False
        name = (held or "").removesuffix(".weight")
        module: Any = None if converted else self.modules.get(name)
        if held is None or (stored in self.split_expert_names and module is None):
            self._place_unused(stored, found)
            return
        classes = class_names(module) if module is not None else ()
        if module is None or (module.weight.dim() == 2 and not isinstance(module, nn.Embedding)):
            # Checkpoints from before transformers 5 target routers as Linear layers.
            classes += ("Linear",)
        by_disk, by_any = self._schemes_for(stored, name, classes)
        if (scheme := by_disk or by_any or self.config.scheme_for(with_server_names([stored, name]), classes)) is None:
            problem = "is unexpected: the config has that layer in `ignore`, or not in `targets`"
            raise checks.fault(f"{stored}.{min(found.keys() - {'weight'} or found)}", problem)
        # compressed-tensors quantizes a Conv1D's weight as it is held, so its groups run along the outputs.
        sideways = is_conv1d(module) and isinstance(self.reader, CompressedTensors) and not self.config.module_layout
        if isinstance(self.reader, GptqReader) and isinstance(module, nn.Embedding):
            # GPTQModel stores an embedding transposed.
            table = self.reader.table(stored, scheme, found, *module.weight.shape) if is_table(module) else None
            if table is not None:
                self.result.layers[name] = table
            else:
                self.result.dense[key] = self.reader.expanded_table(stored, scheme, found, *module.weight.shape)
                self.result.expanded.append(stored)
        elif is_table(module):
            self.result.layers[name] = self.reader.layer(stored, table_scheme(scheme), found, *module.weight.shape)
        elif module is not None and is_packable(module) and not sideways:
            rows, columns = reversed(module.weight.shape) if is_conv1d(module) else module.weight.shape
            self.result.layers[name] = self.reader.layer(stored, scheme, found, rows, columns)
            self._drop_zero_bias(stored, name, module)
        else:
            matrix = module is not None and module.weight.dim() == 2
            rows, columns = module.weight.shape if matrix else self.reader.shape(stored)
            read = partial(_expand, self.reader.layer(stored, scheme, found, rows, columns), columns)
            self.result.dense[key] = Stored.computed((rows, columns), torch.float32, read)
            self.result.expanded.append(stored)

    def _expand_stacked(self, stored: str, key: str, found: Mapping[str, Stored]) -> None:
        """Place experts whose codes are stacked in one tensor, and whose scales are too, as one expanded weight."""
        scheme = self.config.scheme_for([stored], ("Linear",))
        codes = found.get("weight")
        if scheme is None or codes is None:
            raise checks.fault(
                f"{stored}.{min(found)}", "stacks experts that the config does not target, or packs them"
            )
        count, rows, columns = codes.shape

        def one_expert(tensor: Stored, index: int) -> Stored:
            if len(tensor.shape) < 2 and tensor.shape != (count,):
                return tensor
            if tensor.shape[0] != count:
                raise checks.fault(
                    f"{stored}.weight", f"has {count} experts, but a scale of shape {list(tensor.shape)}"
                )
            return Stored.computed(tensor.shape[1:], tensor.dtype, lambda: tensor.rows([index])[0])

        parts = [{leaf: one_expert(tensor, index) for leaf, tensor in found.items()} for index in range(count)]
        layers = [self.reader.layer(stored, scheme, part, rows, columns) for part in parts]

        def read(experts: Sequence[int] = range(count)) -> Tensor:
            return torch.stack([_expand(layers[index], columns) for index in experts])

        self.result.dense[key] = Stored(codes.shape, torch.float32, read, read, read)
        self.result.expanded.append(stored)

    def _drop_zero_bias(self, stored: str, name: str, module: nn.Module) -> None:
        """Drop the stored bias of a layer that has none in the model, and raise unless it is all zeros.

        Neural Compressor gives every layer a bias.
        """
        keys = [key for key in (f"{stored}.bias", f"{name}.bias") if key in self.result.dense]
        if not keys or module.bias is not None:
            return
        if self.result.dense.pop(keys[0]).read_once().any():
            raise checks.fault(f"{stored}.bias", "is unexpected: the model's layer has no bias")

    def _place_unused(self, stored: str, found: Mapping[str, Stored]) -> None:
        """Pass on the tensors of a quantized layer that the model lacks, or raise if the model should have that layer.

        transformers lists such tensors as unexpected, unless the model's class expects to drop them.
        """
        config = self.model.config.get_text_config()
        dropped = [*(self.model._keys_to_ignore_on_load_unexpected or ()), r"(^|\.)mtp"]
        depth = getattr(config, "num_hidden_layers", 0)
        extra = getattr(config, "num_nextn_predict_layers", 0)
        if isinstance(depth, int) and isinstance(extra, int):
            dropped += [rf"layers\.{depth + index}\." for index in range(min(extra, 64))]
        has_weight = bool(found.keys() & {"weight", "weight_packed", "qweight"})
        is_dropped = any(re.search(pattern, f"{stored}.weight") for pattern in dropped)
        is_needed = (
            _is_saved_from_same_class(self.model)
            or stored in self.split_expert_names
            or self._is_past_the_last_block(stored)
        )
        if not is_dropped and (is_needed or not has_weight):
            raise checks.fault(
                f"{stored}.{min(found)}", f"is unexpected: {type(self.model).__name__} has no such layer"
            )
        self.result.dense.update({f"{stored}.{leaf}": tensor for leaf, tensor in found.items()})

    def _is_past_the_last_block(self, stored: str) -> bool:
        """Whether a stored layer belongs to a list of blocks that the model has, and that the config cuts short."""
        name = self.names.renamed(f"{stored}.weight")
        if (number := _IN_A_BLOCK.search(name)) is None:
            return False
        path = name[: number.start()]
        prefix = f"{self.model.base_model_prefix}."
        lists = (self.modules.get(spelling) for spelling in (path, path.removeprefix(prefix), prefix + path))
        return any(isinstance(blocks, nn.ModuleList) and int(number[0].strip(".")) >= len(blocks) for blocks in lists)

    def share_tied(self) -> None:
        """Give both layers of a tie the same StoredLayer, where the checkpoint stores only one of them."""
        layers = self.result.layers
        stored = {self.names.of(key)[0] or key for key in self.result.dense} if layers else set()
        pairs = list(tied_layers(self.model).items())
        for absent, present in [pair[::-1] for pair in pairs] + pairs:
            lacking = absent not in layers and f"{absent}.weight" not in stored
            if lacking and present in layers and (is_packable(self.modules[absent]) or is_table(self.modules[absent])):
                layers[absent] = layers[present]


def _read_cache_scales(
    model: PreTrainedModel, reader: FormatReader, conversions: Sequence[WeightTransform]
) -> dict[str, dict[str, Tensor]]:
    """The checked key and value scales of each attention module whose cache is quantized, by its name in the model."""
    config = reader.config
    found = reader.kv
    if config.kv_cache_scheme is None:
        for module, surplus in found.items():
            raise checks.fault(f"{module}.{min(surplus)}", "is unexpected: the config has no kv_cache_scheme")
        return {}
    attentions = attention_modules(model)
    ignore = Matcher(config.ignore)
    names = MemoryNames(conversions, {f"{name}.k_scale" for name in attentions}, model.base_model_prefix)
    stored_names = {names.of(f"{module}.k_scale", convert=False)[0]: module for module in found}
    scales = {}
    for name, attention in attentions.items():
        stored = stored_names.get(f"{name}.k_scale", name)
        if stored in found or ignore.best([name]) is None:
            heads = kv_heads(attention, model.config) if config.kv_cache_scheme.strategy == "attn_head" else 1
            scales[name] = read_kv_scales(stored, config.kv_cache_scheme, found.get(stored, {}), heads)
    return scales


def place(
    model: PreTrainedModel,
    settings: Settings | None,
    files: Sequence[str | Path],
    tensors: Mapping[str, Stored],
    conversions: Sequence[WeightTransform] | None = None,
) -> Placement:
    """Decide where each tensor of a quantized checkpoint goes, and split the model's experts as needed.

    A config that contradicts the tensors raises CheckpointError.
    """
    if conversions is None:
        conversions = get_model_conversion_mapping(model)
    names = MemoryNames(conversions, model.state_dict().keys(), model.base_model_prefix)
    reader = open_reader(settings, files, tensors, lambda key: names.of(key)[0] is not None)
    placer = _Placer(model, reader, names)
    for module, found in reader.quantized.items():
        placer.place_quantized(module, found)
    placer.place_dense()
    placer.share_tied()
    placer.result.kv_scales = _read_cache_scales(model, reader, conversions)
    return placer.result
