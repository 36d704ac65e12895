"""Writes the outcome of a run on a skeleton as `save_pretrained` would write the whole model, a part at a time."""

import copy
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save

from hf_quant_plugin.calibration.passes.outcome import Outcome
from hf_quant_plugin.checkpoint import unused
from hf_quant_plugin.checkpoint.shards import write_shards
from hf_quant_plugin.checkpoint.source import Origin
from hf_quant_plugin.checkpoint.tensors import Stored
from hf_quant_plugin.errors import CheckpointError
from hf_quant_plugin.formats.storage import tensor_specs
from hf_quant_plugin.loading.marking import adopt
from hf_quant_plugin.loading.meta_model import Opened
from hf_quant_plugin.loading.saving import disk_state, omitted_keys
from hf_quant_plugin.loading.streaming import open_checkpoint
from hf_quant_plugin.modeling.blocks import ancestors, find_blocks
from hf_quant_plugin.modeling.names import DiskNames
from hf_quant_plugin.nn.experts import SplitExperts, fuse_experts
from hf_quant_plugin.nn.kv_cache import quantize_kv_cache
from hf_quant_plugin.nn.linear import PackedLinear
from hf_quant_plugin.recipes.plan import Plan

#: Small blocks are written together up to this size, since naming each part takes a pass over the whole model.
_PART_BYTES = 64 << 20


def packed_skeleton(skeleton: Any, plan: Plan) -> Any:
    """A copy with the modules and the config that the model will have once it is quantized."""
    model = copy.deepcopy(skeleton)
    for layer in plan.weights:
        specs = tensor_specs(layer.scheme, *layer.shape, layer.dtype)
        tensors = {leaf: torch.empty(shape, dtype=dtype, device="meta") for leaf, (shape, dtype) in specs.items()}
        dense_layers = [model.get_submodule(name) for name in layer.names]
        packed = {dense: PackedLinear.replacing(dense, layer.scheme, tensors) for dense in dense_layers}
        for name, dense in zip(layer.names, dense_layers, strict=True):
            model.set_submodule(name, packed[dense])
    fuse_experts(model)
    if plan.layers or plan.kv_cache_scheme:
        adopt(model, plan.groups, plan.kv_cache_scheme, ignore=plan.ignore)
    return model


def layout(model: Any) -> dict[str, Tensor]:
    """The stored name, shape and dtype of each tensor of a packed skeleton."""
    return _as_stored(model, {key: tensor.to("meta") for key, tensor in model.state_dict().items()})


def _as_stored(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    if getattr(model, "hf_quantizer", None) is not None:
        return disk_state(model, state)
    omitted = omitted_keys(model)
    return revert_weight_conversion(model, {key: tensor for key, tensor in state.items() if key not in omitted})


class FolderWriter:
    def __init__(self, opened: Opened, outcome: Outcome) -> None:
        self._dense, self._source, self._outcome = opened.model, opened.source, outcome
        self._dropped = unused.worth_keeping(opened.unused)
        self._packed = lru_cache(1)(outcome.tensors)
        self._model = packed_skeleton(opened.model, outcome.plan)
        for name, tensors in outcome.cache_tensors().items():
            assert outcome.plan.kv_cache_scheme is not None
            quantize_kv_cache(self._model.get_submodule(name), outcome.plan.kv_cache_scheme, tensors)
        self._state = self._model.state_dict()

    def write(self, folder: Path, max_shard_bytes: int) -> None:
        """config.json comes last: without it no loader takes the folder for a model."""
        model, copied = self._model, {name: stored.placeholder() for name, stored in self._dropped.items()}
        write_shards(folder, {**layout(model), **copied}, self._tensors(), max_shard_bytes)
        model.config.dtype, model.config.architectures = model.dtype, [type(model).__name__]
        if model.is_remote_code():
            custom_object_save(model, folder, config=model.config)
        if model.can_generate():
            # Its `save_pretrained` refuses settings that load, such as a temperature without sampling.
            model.generation_config.to_json_file(folder / "generation_config.json", keys_to_pop=["compile_config"])
        model.config.save_pretrained(folder)
        unused.ignore_in_config(folder, self._dropped)

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        for keys in self._parts():
            stored = _as_stored(self._model, {key: self._value(key) for key in keys})
            while stored:
                yield stored.popitem()
        for name, copied in self._dropped.items():
            yield name, copied.read()

    def _parts(self) -> Iterator[list[str]]:
        """Groups of keys, none of which parts tensors that are stored as one."""
        blocks, names, omitted = find_blocks(self._model), DiskNames(self._model), omitted_keys(self._model)
        units: dict[str, list[str]] = {}
        for key in (key for key in self._state if key not in omitted):
            module = key.rpartition(".")[0]
            block = next((outer for outer in ancestors(module) if outer in blocks), None)
            units.setdefault(block or ("" if names.is_converted(module) else module), []).append(key)
        part: list[str] = []
        size = 0
        for keys in units.values():
            more = sum(self._state[key].nbytes for key in keys)
            if part and size + more > _PART_BYTES:
                yield part
                part, size = [], 0
            part, size = part + keys, size + more
        yield part

    def _value(self, key: str) -> Tensor:
        path, _, leaf = key.rpartition(".")
        if not self._state[key].is_meta:
            return self._state[key]
        if path in self._outcome.plan.layers and leaf != "bias":
            return self._packed(path)[leaf]
        experts, fused = self._dense.get_submodule(path), leaf.removesuffix("_bias")
        if isinstance(experts, SplitExperts) and fused in experts.layout:
            kind, projections = "weight" if fused == leaf else "bias", experts.layout[fused]
            names = [[f"{path}.{index}.{part}.{kind}" for part in projections] for index in range(len(experts))]
            return experts._join([[self._parameter(name) for name in row] for row in names])
        return self._parameter(key)

    def _parameter(self, name: str) -> Tensor:
        return self._outcome.edited(name, self._source.read(name))

    def check(self, folder: Path, trust_remote_code: bool) -> None:
        """Open the folder as any reader would, and compare each tensor with the run's, bit for bit."""
        plan = self._outcome.plan
        found = open_checkpoint(Origin(folder, trust_remote_code=trust_remote_code))
        assert found is not None
        _expect(found.layers.keys() == plan.layers.keys(), "the list of quantized layers")
        for name, layer in found.layers.items():
            (scheme, tensors), planned = layer.read(), plan.layers[name].scheme
            _expect((str(scheme), scheme.format) == (str(planned), planned.format), f"the scheme of {name}")
            _expect(_same(tensors, self._packed(name)), name)
        parameters = dict(found.model.named_parameters(remove_duplicate=False))
        for name, _ in self._dense.named_parameters(remove_duplicate=False):
            if name.removesuffix(".weight") not in plan.layers:
                held = name in parameters
                _expect(held and _same({name: found.source.read(name)}, {name: self._parameter(name)}), name)
        buffers = {key: tensor for key, tensor in self._state.items() if not tensor.is_meta}
        reread = {key: tensor for key, tensor in found.model.state_dict().items() if not tensor.is_meta}
        _expect(_same(reread, buffers), "the buffers")
        _expect(_same_stored(unused.worth_keeping(found.unused), self._dropped), "the copied tensors")


def _same(found: Mapping[str, Tensor], wanted: Mapping[str, Tensor]) -> bool:
    def bits(tensor: Tensor) -> Tensor:
        return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)

    return found.keys() == wanted.keys() and all(
        (tensor.shape, tensor.dtype) == (found[name].shape, found[name].dtype)
        and torch.equal(bits(tensor), bits(found[name]))
        for name, tensor in wanted.items()
    )


def _same_stored(found: Mapping[str, Stored], wanted: Mapping[str, Stored]) -> bool:
    return found.keys() == wanted.keys() and all(_same({n: found[n].read()}, {n: wanted[n].read()}) for n in wanted)


def _expect(agrees: bool, what: str) -> None:
    if not agrees:
        raise CheckpointError(
            f"The written checkpoint does not read back as the quantized model: it differs in {what}. Nothing was "
            "published. Check the disk and run the same command again; if this recurs, please report it."
        )
