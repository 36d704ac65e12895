"""Loading a quantized checkpoint into packed layers, within `from_pretrained`.

transformers loads the ordinary tensors. The packed ones are checked and handed to their layers afterwards, mapped from
the file, so that nothing casts, copies or initialises them.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightTransform
from transformers.modeling_utils import LoadStateDictConfig

from hf_quant_plugin.checkpoint import checks
from hf_quant_plugin.checkpoint.gguf.names import is_gguf
from hf_quant_plugin.checkpoint.quantization_config import build_config
from hf_quant_plugin.checkpoint.readers.compressed_tensors import CompressedTensors
from hf_quant_plugin.checkpoint.readers.registry import Settings
from hf_quant_plugin.checkpoint.tensors import FLOATS, Stored, same_bits
from hf_quant_plugin.checkpoint.weight_files import open_weights
from hf_quant_plugin.errors import FallbackWarning
from hf_quant_plugin.formats.compressed_tensors import CompressedConfig
from hf_quant_plugin.formats.scheme import Scheme
from hf_quant_plugin.formats.targets import class_names
from hf_quant_plugin.kernels.devices import device_for
from hf_quant_plugin.kernels.devices.base import grids_of
from hf_quant_plugin.loading.devices import compute_device, keep_from_offloading, storage_device
from hf_quant_plugin.loading.placing import must_be_stored, place
from hf_quant_plugin.modeling import ties
from hf_quant_plugin.modeling.names import DiskNames
from hf_quant_plugin.nn.embedding import is_table, packed_like
from hf_quant_plugin.nn.experts import SplitExperts
from hf_quant_plugin.nn.linear import is_packable
from hf_quant_plugin.nn.packed import PackedModule
from hf_quant_plugin.nn.quantized_cache import quantize_kv_cache
from hf_quant_plugin.utils.memory import trim_heap

#: Freed memory is given back to the system each time that this many bytes of packed layers have been read.
_TRIM_BYTES = 16 << 20


class PackedLoad:
    """The state of one `from_pretrained` call that keeps a checkpoint packed.

    Creating it replaces the quantized layers of the meta model by packed ones. Then `load_dense` loads the ordinary
    tensors, and `finish` the packed ones.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        settings: Settings | None,
        files: Sequence[str],
        state_dict: Mapping[str, Tensor | Stored] | None,
        conversions: Sequence[WeightTransform],
    ) -> None:
        if state_dict is None:
            tensors = open_weights(files)
        else:
            tensors = {
                key: value if isinstance(value, Stored) else Stored.of(value) for key, value in state_dict.items()
            }
        self._dense_state = model.state_dict()
        self._placement = place(model, settings, files, tensors, conversions)
        self._reader = self._placement.reader
        self._names = self._placement.names
        # transformers can offload a tensor by pointing at its file only if it is stored there as it will be loaded.
        rewritten = [key for key, stored in self._placement.dense.items() if tensors.get(key) is not stored]
        self._files = list(files) if files and not (rewritten or is_gguf(files[0])) else None
        self._device_map: dict[str, Any] | None = None
        self._may_map = True
        self._replace_layers(model)
        self._keep_ties_of_parameters(model, rewritten)

    def _replace_layers(self, model: PreTrainedModel) -> None:
        """Replace each quantized layer of the meta model by a packed one whose tensors are on the meta device."""
        dense = {name: model.get_submodule(name) for name in self._placement.layers}
        wider_dtypes = model._get_dtype_plan(model.config.dtype)
        for name, layer in self._placement.layers.items():
            packed = packed_like(dense[name], layer.scheme, layer.placeholders)
            wider = (dtype for part, dtype in wider_dtypes.items() if f".{part}." in f".{name}.")
            packed.dense_dtype = next(wider, packed.dense_dtype)
            model.set_submodule(name, packed)
        for module in model.modules():
            # The initialiser of a module that holds split experts may reach for their fused Parameters.
            if any(isinstance(child, SplitExperts) for child in module.children()) and not module._buffers:
                vars(module)["_is_hf_initialized"] = True

    def _keep_ties_of_parameters(self, model: PreTrainedModel, rewritten: Sequence[str]) -> None:
        """Leave transformers only the ties that it can make: those between tensors that it loads as they are stored.

        `rewritten` are the keys of the tensors that the reader has changed. Neural Compressor's scaled head is one,
        and is no longer the embedding that its config ties it to.
        """
        untied = {self._names.of(key)[0] for key in rewritten}
        kept = {}
        for target, source in ties.declared_ties(model).items():
            if target not in untied and all(ties.parameter(model, name) is not None for name in (target, source)):
                kept[target] = source
        ties.set_ties(model, kept)

    def load_dense(
        self, model: PreTrainedModel, load_config: LoadStateDictConfig, stock_load: Callable[..., Any]
    ) -> Any:
        """Have transformers load the tensors that are not packed, and raise if one is missing or has the wrong shape.

        `stock_load(state_dict, files)` runs transformers' `_load_pretrained_model`, whose result this returns.
        """
        self._device_map = load_config.device_map
        self._may_map = not load_config.disable_mmap
        for name in self._placement.layers:
            _packed_layer(model, name).set_tensors({})
        shapes = {key: tuple(tensor.shape) for key, tensor in model.state_dict().items()}
        dense = {}
        resized = set()
        for key, stored in self._placement.dense.items():
            held, is_converted = self._names.of(key)
            name = held or key
            # transformers 5.21 checks no shapes once there is a quantizer.
            if is_converted or shapes.get(name, stored.shape) == stored.shape:
                dense[key] = self._tensor_to_load(key, stored)
            elif load_config.ignore_mismatched_sizes and name.rpartition(".")[0] not in self._placement.layers:
                resized.add(name)
            else:
                raise _shape_error(key, stored.shape, shapes[name])
        info, offload_index = stock_load(dense, self._files)
        loaded_shapes = {key: tuple(tensor.shape) for key, tensor in model.state_dict().items()}
        for key, shape in [*loaded_shapes.items(), *(mismatch[:2] for mismatch in info.mismatched_keys)]:
            if tuple(shape) != shapes[key]:
                raise _shape_error(key, shape, shapes[key])
        self._refuse_missing(model, info.missing_keys - resized)
        _untie_what_differs(model, info.missing_keys)
        return info, offload_index

    def _tensor_to_load(self, key: str, stored: Stored) -> Stored:
        """The tensor to give transformers: mapped from its file if it is used as stored, and else read into memory.

        The mapped pages of a tensor that is cast or converted would stay resident beside the copy.
        """
        held, is_converted = self._names.of(key)
        if held is None:
            return stored.unmapped()
        wanted = self._dense_state[held]
        if wanted.is_floating_point() and stored.dtype not in FLOATS:
            raise checks.fault(key, f"is {checks.describe(stored.shape, stored.dtype)}, but the model needs floats")
        is_used_as_stored = not is_converted and wanted.dtype == stored.dtype
        return stored if is_used_as_stored and self._may_map else stored.unmapped()

    def _refuse_missing(self, model: PreTrainedModel, missing: set[str]) -> None:
        """Raise for a missing tensor that the checkpoint must have. transformers would make it random, and log that."""
        tied = model.all_tied_weights_keys
        loaded_ties = {tied.get(key, key) for key in [*tied, *tied.values()] if key not in missing}
        for key in sorted(key for key in missing if tied.get(key, key) not in loaded_ties):
            path, _, leaf = key.rpartition(".")
            module = model.get_submodule(path)
            if isinstance(module, PackedModule) or (leaf in module._parameters and must_be_stored(model, key)):
                stored_path = DiskNames(model).of(path)
                is_matrix = leaf == "weight" and (is_packable(module) or is_table(module))
                scheme = self._reader.config.scheme_for([stored_path, path], class_names(module))
                leaves = self._reader.missing(scheme) if is_matrix and scheme else [leaf]
                prefix = self._stored_prefix(model)
                raise checks.fault(" or ".join(f"{prefix}{stored_path}.{name}" for name in leaves), "is missing")

    def _stored_prefix(self, model: PreTrainedModel) -> str:
        """The prefix that stored keys have and the model's lack, if a base model is read from a model with a head."""
        prefix = f"{model.base_model_prefix}."
        is_stored_with_a_head = any(key.startswith(prefix) for key in self._placement.dense)
        return prefix if model.base_model is model and is_stored_with_a_head else ""

    def finish(self, model: PreTrainedModel) -> CompressedConfig:
        """Give the packed layers and the key-value cache their tensors, and return the config that a save writes."""
        self._fill_packed_layers(model)
        config = self._reader.config
        for name, scales in self._placement.kv_scales.items():
            assert config.kv_cache_scheme is not None
            device = compute_device(name, self._device_map)
            device_for(device).require([config.kv_cache_scheme])
            on_device = {leaf: tensor.to(device) for leaf, tensor in scales.items()}
            quantize_kv_cache(model.get_submodule(name), config.kv_cache_scheme, on_device)
        if expanded := self._placement.expanded:
            warnings.warn(
                f"{len(expanded)} quantized modules, such as {expanded[0]}, are no plain Linear layers in this model. "
                "Their weights were expanded to floats, and their inputs are not quantized.",
                FallbackWarning,
                stacklevel=2,
            )
        groups = []
        if isinstance(self._reader, CompressedTensors):
            groups = [(group.targets, group.scheme) for group in config.groups]
        return build_config(model, groups, config.kv_cache_scheme, config.ignore)

    def _fill_packed_layers(self, model: PreTrainedModel) -> None:
        """Read each packed layer's tensors onto its device. Tied layers share the tensors that are equal."""
        layers = self._placement.layers
        tied_to = ties.tied_layers(model)
        # This holds the scheme and the tensors of each StoredLayer that has been read, by its id.
        already_read: dict[int, tuple[Scheme, dict[str, Tensor]]] = {}
        untrimmed_bytes = 0
        # The source of a tie is filled before the layer that is tied to it.
        for name in sorted(layers, key=lambda name: name in tied_to):
            layer = layers[name]
            device = storage_device(name, self._device_map)
            device_for(compute_device(name, self._device_map)).require(grids_of([layer.scheme]))
            must_copy = not self._may_map and id(layer) not in already_read
            scheme, tensors = already_read.get(id(layer)) or layer.read()
            tensors = {leaf: tensor.to(device, copy=must_copy) for leaf, tensor in tensors.items()}
            source = layers.get(tied_to.get(name, ""))
            if id(source) in already_read:
                # Some writers store both halves of a tie.
                for leaf, twin in already_read[id(source)][1].items():
                    if leaf in tensors and tensors[leaf].device == twin.device and same_bits(tensors[leaf], twin):
                        tensors[leaf] = twin
            already_read[id(layer)] = scheme, tensors
            packed = _packed_layer(model, name)
            packed.scheme = scheme
            packed.set_tensors(tensors)
            keep_from_offloading(packed, name, self._device_map)
            # A layer that was rearranged leaves a hole of its own size in the heap.
            untrimmed_bytes += sum(tensor.nbytes for tensor in tensors.values())
            if untrimmed_bytes > _TRIM_BYTES:
                untrimmed_bytes = 0
                trim_heap()


def _packed_layer(model: PreTrainedModel, name: str) -> PackedModule:
    layer = model.get_submodule(name)
    assert isinstance(layer, PackedModule)
    return layer


def _untie_what_differs(model: PreTrainedModel, missing: set[str]) -> None:
    """Undo each tie for which the checkpoint holds two different tensors, so that both of them count."""
    kept = {}
    for target, source in model.all_tied_weights_keys.items():
        are_both_stored = not {target, source} & missing
        if not (are_both_stored and ties.differ(ties.parameter(model, target), ties.parameter(model, source))):
            kept[target] = source
    ties.set_ties(model, kept)


def _shape_error(name: str, found: Sequence[int], needed: Sequence[int]) -> Exception:
    return checks.fault(name, f"has shape {list(found)}, but the model needs {list(needed)}")
