"""Repacking a checkpoint's tensors into the bytes of GGUF tensors, one at a time."""

import math
from collections import Counter

import torch
from torch import Tensor

from hf_quant_plugin.checkpoint.gguf.header import Header
from hf_quant_plugin.checkpoint.gguf.links import Link
from hf_quant_plugin.checkpoint.tensors import as_bytes
from hf_quant_plugin.errors import UnsupportedError
from hf_quant_plugin.formats.scheme import Scheme
from hf_quant_plugin.loading.streaming import StreamedModel
from hf_quant_plugin.nn.ops import dense_weight
from hf_quant_plugin.nn.quantized_cache import kv_cache_scheme_of
from hf_quant_plugin.utils.wording import some
from hf_quant_plugin.write.runtimes.llamacpp import ggml_types
from hf_quant_plugin.write.runtimes.llamacpp.tensor_table import RANK_HEAD, GgufTensor, lay_out

#: The largest relative change of a weight that float16 scales may make. Rounding to 8 bits makes about half of it.
_MAX_CHANGE = 0.01
#: Changes below this come from a few groups that are next to zero.
_NEGLIGIBLE = 1e-6


class Repacker:
    """An opened checkpoint, laid out as the tensors of a GGUF file. Each tensor is repacked when it is read."""

    def __init__(self, opened: StreamedModel, header: Header) -> None:
        assert opened.weights is not None
        self.header = header
        self._model = opened.model
        self._weights = opened.weights
        self._layers = opened.layers
        #: How many of the layers read so far have each scheme and type.
        self._repacked: Counter[tuple[Scheme, str]] = Counter()
        self._largest_change = 0.0
        if opened.expanded:
            header.notes.append(f"Written as floats, since they do not load packed: {some(opened.expanded)}.")
        self.entries = lay_out(header, self._model, self._layers, self._block_type)

    def weight_counts(self) -> dict[str, int]:
        """The number of weights in each GGML type, the commonest first."""
        counts: Counter[str] = Counter()
        for entry in self.entries:
            counts[entry.kind] += math.prod(entry.shape)
        return dict(counts.most_common())

    def _block_type(self, path: str, columns: int) -> str:
        """The GGML type of a layer, chosen from its stored tensors, which can correct its config's scheme."""
        scheme, tensors = self._layers[path].read()
        return ggml_types.block_type(path, scheme, columns, tensors.get("weight_g_idx"))

    def read(self, entry: GgufTensor) -> Tensor:
        """The bytes of one GGUF tensor."""
        link = entry.link
        if link is None:
            data = torch.ones(entry.shape) if entry.scaled else self.header.tensors[entry.name]
        else:
            links = [link] if entry.joined is None else [link, entry.joined]
            sources = ((each, each.paths[index]) for index in range(len(link.paths)) for each in links)
            parts = [_arranged(entry, each, self._read_part(entry, each, path)) for each, path in sources]
            data = torch.cat(parts) if len(parts) > 1 else parts[0]
        if entry.scaled:
            data = data / torch.cat([self._layers[path].read()[1]["weight_global_scale"] for path in entry.scaled])
        if entry.name == RANK_HEAD:
            # In every type, bytes of zero are weights of zero.
            rows = [torch.zeros_like(data[0]) if token is None else data[token] for token in self.header.rank_tokens]
            data = torch.stack(rows)
        return as_bytes(data)

    def _read_part(self, entry: GgufTensor, link: Link, path: str) -> Tensor:
        """The data that one module gives to a GGUF tensor, outputs first. Each expert gives one such part."""
        key = f"{path}.{link.leaf}"
        if entry.kind not in ggml_types.FLOAT_TYPES.values():
            return self._repack(entry, path)
        if link.leaf == "weight" and path in self._layers:  # The layer is a router.
            return dense_weight(*self._layers[path].read(), link.shape[1])
        tensor = self._weights.stored(key).float() if entry.kind == "F32" else self._weights.read(key)
        tensor = tensor.T if link.is_transposed else tensor
        return link.rule.to_file(link.config, tensor) if link.rule.to_file else tensor

    def _repack(self, entry: GgufTensor, path: str) -> Tensor:
        """The GGML blocks of one packed layer. A layer whose scales do not fit float16 is refused."""
        scheme, tensors = self._layers[path].read()
        data, change = ggml_types.pack(entry.kind, scheme, tensors, entry.shape[-1])
        if not change <= _MAX_CHANGE:
            raise UnsupportedError(
                f"The scales of {path} are outside the range of float16, in which GGUF holds them. "
                "Quantize the dense model again, with this layer in --ignore (ignore)."
            )
        if entry.name != RANK_HEAD and not entry.part:
            self._repacked[scheme, entry.kind] += 1
        self._largest_change = max(self._largest_change, change)
        return data

    def notes(self) -> list[str]:
        """The ways in which the file departs from the checkpoint, complete once every tensor has been read."""
        notes = self.header.notes + [
            f"{count} layers of {scheme.weights} are written as {kind}, the narrowest type that holds them exactly."
            for (scheme, kind), count in self._repacked.items()
            if ggml_types.is_wider(kind, scheme.weights)
        ]
        if self._largest_change > _NEGLIGIBLE:
            notes.append(f"GGUF's scales are float16, which changes a layer by at most {self._largest_change:.0e}.")
        has_cache = any(kv_cache_scheme_of(module) is not None for module in self._model.modules())
        if has_cache or any(scheme.input_activations for scheme, _ in self._repacked):
            notes.append("The schemes of activations and of the cache are left out; llama.cpp rounds them its own way.")
        if any(kind == "NVFP4" for _, kind in self._repacked):
            notes.append(
                "NVFP4 needs a recent llama.cpp, such as that of llama-cpp-python 0.3.38. Older ones, such as build "
                "9222, misread its global scales in some architectures and give wrong results without an error."
            )
        return notes


def _arranged(entry: GgufTensor, link: Link, data: Tensor) -> Tensor:
    """The rows of one module's values or blocks that a GGUF tensor holds, with rows and columns in the file's order."""
    if (rows := link.row_order()) is not None:
        data = data[rows]
    if (columns := link.column_order()) is not None:
        block = ggml_types.BLOCK_SIZES[entry.kind][0]
        data = data.unflatten(1, (len(columns) // block, -1))[:, columns[::block] // block].flatten(1)
    return data.chunk(len(link.names))[entry.part]
