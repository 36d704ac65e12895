"""One `from_pretrained` of a quantized checkpoint.

transformers loads the ordinary tensors. The packed ones are checked and handed to their layers afterwards, mapped from
the file, so that nothing casts, copies or initialises them.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from hf_quant_plugin.checkpoint import checks
from hf_quant_plugin.checkpoint.quantization_config import build_config
from hf_quant_plugin.checkpoint.readers.compressed_tensors import CompressedTensors
from hf_quant_plugin.checkpoint.readers.registry import Settings
from hf_quant_plugin.checkpoint.tensors import FLOATS, Stored, open_files, same_bits
from hf_quant_plugin.errors import FallbackWarning
from hf_quant_plugin.formats.compressed_tensors import CompressedConfig
from hf_quant_plugin.formats.scheme import Scheme
from hf_quant_plugin.formats.targets import class_names
from hf_quant_plugin.loading.devices import home_of, keep_from_offloading
from hf_quant_plugin.loading.placing import must_be_stored, place
from hf_quant_plugin.modeling import ties
from hf_quant_plugin.modeling.names import DiskNames
from hf_quant_plugin.nn.embedding import is_table, packed_like
from hf_quant_plugin.nn.experts import SplitExperts
from hf_quant_plugin.nn.linear import is_packable
from hf_quant_plugin.nn.packed import PackedModule
from hf_quant_plugin.nn.quantized_cache import quantize_kv_cache
from hf_quant_plugin.utils.memory import trim_heap

_TRIM_BYTES = 16 << 20


class Reading:
    """Made on the meta model, whose layers it replaces. `load_dense` and `finish` follow."""

    def __init__(
        self,
        model: Any,
        settings: Settings | None,
        files: Sequence[str],
        state_dict: Mapping[str, Tensor | Stored] | None,
        conversions: Sequence[Any],
    ) -> None:
        tensors = (
            open_files(files)
            if state_dict is None
            else {k: t if isinstance(t, Stored) else Stored.of(t) for k, t in state_dict.items()}
        )
        self._held = model.state_dict()
        self.placement = place(model, settings, files, tensors, conversions)
        self.reader, self.kv, self._names = self.placement.reader, self.placement.kv, self.placement.names
        # transformers can offload a tensor by pointing at its file only if it is there as it will be loaded.
        rewritten = [key for key, stored in self.placement.dense.items() if tensors.get(key) is not stored]
        self._files = list(files) if files and not rewritten else None
        self._device_map: dict[str, Any] | None = None
        self._mapped = True
        self._replace_layers(model)
        # Neural Compressor's scaled head is no longer the embedding that its config ties it to.
        untied = {self._names.of(key)[0] for key in rewritten}
        held = {t: s for t, s in ties.declared_ties(model).items() if t not in untied}
        ties.set_ties(
            model, {t: s for t, s in held.items() if all(ties.parameter(model, n) is not None for n in (t, s))}
        )

    def _replace_layers(self, model: Any) -> None:
        dense = {name: model.get_submodule(name) for name in self.placement.layers}
        wide = model._get_dtype_plan(model.config.dtype)
        for name, layer in self.placement.layers.items():
            packed = packed_like(dense[name], layer.scheme, layer.placeholders)
            packed.dense_dtype = next((wide[part] for part in wide if f".{part}." in f".{name}."), packed.dense_dtype)
            model.set_submodule(name, packed)
        for module in model.modules():
            # Its initialiser may reach for the fused Parameters.
            if any(isinstance(child, SplitExperts) for child in module.children()) and not module._buffers:
                module._is_hf_initialized = True

    def _source(self, key: str, stored: Stored) -> Stored:
        """Mapped pages would stay resident beside a converted copy."""
        held, converted = self._names.of(key)
        kept = held is not None and not converted and self._held[held].dtype == stored.dtype
        if held is not None and self._held[held].is_floating_point() and stored.dtype not in FLOATS:
            raise checks.fault(key, f"is {checks.describe(stored.shape, stored.dtype)}, but the model needs floats")
        return stored if kept and self._mapped else stored.unmapped()

    def load_dense(self, model: Any, load_config: Any, proceed: Callable[..., Any]) -> Any:
        self._device_map, self._mapped = load_config.device_map, not load_config.disable_mmap
        for name in self.placement.layers:
            model.get_submodule(name).set_tensors({})
        shapes = {key: tuple(tensor.shape) for key, tensor in model.state_dict().items()}
        dense, resized = {}, set()
        for key, stored in self.placement.dense.items():
            held, converted = self._names.of(key)
            name = held or key
            # Older releases of transformers check no shapes once there is a quantizer.
            if converted or shapes.get(name, stored.shape) == stored.shape:
                dense[key] = self._source(key, stored)
            elif load_config.ignore_mismatched_sizes and name.rpartition(".")[0] not in self.placement.layers:
                resized.add(name)
            else:
                raise _misshapen(key, stored.shape, shapes[name])
        info, offload_index = proceed(dense, self._files)
        found = {key: tuple(tensor.shape) for key, tensor in model.state_dict().items()}
        for key, shape in [*found.items(), *(mismatch[:2] for mismatch in info.mismatched_keys)]:
            if tuple(shape) != shapes[key]:
                raise _misshapen(key, shape, shapes[key])
        self._refuse_gaps(model, info.missing_keys - resized)
        # Where a file holds two different tensors for one tie, both count.
        loaded = {t: s for t, s in model.all_tied_weights_keys.items() if not {t, s} & info.missing_keys}
        apart = {t for t, s in loaded.items() if ties.differ(ties.parameter(model, t), ties.parameter(model, s))}
        ties.set_ties(model, {t: s for t, s in model.all_tied_weights_keys.items() if t not in apart})
        return info, offload_index

    def _refuse_gaps(self, model: Any, missing: set[str]) -> None:
        """transformers would fill them with random numbers, and only log it."""
        tied = model.all_tied_weights_keys
        sources = {tied.get(key, key) for key in [*tied, *tied.values()] if key not in missing}
        for key in sorted(key for key in missing if tied.get(key, key) not in sources):
            path, _, leaf = key.rpartition(".")
            module = model.get_submodule(path)
            if isinstance(module, PackedModule) or (leaf in module._parameters and must_be_stored(model, key)):
                names = DiskNames(model)
                linear = leaf == "weight" and (is_packable(module) or is_table(module))
                scheme = self.reader.config.scheme_for([names.of(path), path], class_names(module))
                leaves = self.reader.missing(scheme) if linear and scheme else [leaf]
                stored = self._stored_prefix(model) + names.of(path)
                raise checks.fault(" or ".join(f"{stored}.{name}" for name in leaves), "is missing")

    def _stored_prefix(self, model: Any) -> str:
        """What the names in the files start with, if a base model is read from a checkpoint that has a head."""
        prefix = f"{model.base_model_prefix}."
        is_stored_with_a_head = any(key.startswith(prefix) for key in self.placement.dense)
        return prefix if model.base_model is model and is_stored_with_a_head else ""

    def finish(self, model: Any) -> CompressedConfig:
        """Hand the packed layers their tensors, and describe the model as it would be saved."""
        self._fill_layers(model)
        config = self.reader.config
        for name, scales in self.kv.items():
            assert config.kv_cache_scheme is not None
            device = home_of(name, self._device_map, running=True)
            on_device = {leaf: tensor.to(device) for leaf, tensor in scales.items()}
            attention = model.get_submodule(name)
            quantize_kv_cache(attention, config.kv_cache_scheme, on_device)
        if expanded := self.placement.expanded:
            warnings.warn(
                f"{len(expanded)} quantized modules, such as {expanded[0]}, are no plain Linear layers in this model. "
                "Their weights were expanded to floats, and their inputs are not quantized.",
                FallbackWarning,
                stacklevel=2,
            )
        groups = [(group.targets, group.scheme) for group in config.groups]
        if not isinstance(self.reader, CompressedTensors):
            groups = []
        return build_config(model, groups, config.kv_cache_scheme, config.ignore)

    def _fill_layers(self, model: Any) -> None:
        layers, sources = self.placement.layers, ties.tied_layers(model)
        done: dict[int, tuple[Scheme, dict[str, Tensor]]] = {}
        untrimmed = 0
        for name in sorted(layers, key=lambda name: name in sources):
            layer, device = layers[name], home_of(name, self._device_map)
            scheme, tensors = done.get(id(layer)) or layer.read()
            tensors = {
                leaf: tensor.to(device, copy=not self._mapped and id(layer) not in done)
                for leaf, tensor in tensors.items()
            }
            if (twin := done.get(id(layers.get(sources.get(name, ""))))) is not None:
                # Some writers store both halves of a tie.
                same = [leaf for leaf in tensors.keys() & twin[1].keys() if _shareable(tensors[leaf], twin[1][leaf])]
                tensors.update({leaf: twin[1][leaf] for leaf in same})
            done[id(layer)] = scheme, tensors
            packed = model.get_submodule(name)
            packed.scheme = scheme
            packed.set_tensors(tensors)
            keep_from_offloading(packed, name, self._device_map)
            # A layer that was rearranged leaves a hole of its own size.
            untrimmed += sum(tensor.nbytes for tensor in tensors.values())
            if untrimmed > _TRIM_BYTES:
                untrimmed = 0
                trim_heap()


def _misshapen(name: str, found: Sequence[int], needed: Sequence[int]) -> Exception:
    return checks.fault(name, f"has shape {list(found)}, but the model needs {list(needed)}")


def _shareable(a: Tensor, b: Tensor) -> bool:
    return a.device == b.device and same_bits(a, b)
