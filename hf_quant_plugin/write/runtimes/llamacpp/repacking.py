"""Repacking a checkpoint's tensors into the bytes of GGUF tensors, one at a time."""

import math
import re
from collections import Counter

import torch
from torch import Tensor

from hf_quant_plugin.checkpoint.tensors import as_bytes
from hf_quant_plugin.errors import UnsupportedError
from hf_quant_plugin.formats.scheme import Scheme
from hf_quant_plugin.loading.streaming import StreamedModel
from hf_quant_plugin.nn.quantized_cache import kv_cache_scheme_of
from hf_quant_plugin.utils.wording import some
from hf_quant_plugin.write.runtimes.llamacpp import ggml_types
from hf_quant_plugin.write.runtimes.llamacpp.architectures import architecture_of, head_dim
from hf_quant_plugin.write.runtimes.llamacpp.header import Header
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
        self._row = architecture_of(self._model)
        self._config = self._model.config.get_text_config()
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
        parts = [self._read_part(entry, path) for path in entry.paths] or [self.header.tensors[entry.name]]
        data = torch.cat(parts) if len(parts) > 1 else parts[0]
        if self._row.permutes and re.search(r"\.attn_[qk]\.(weight|bias)", entry.name):
            # Row 2i of a head takes row i, and row 2i + 1 takes row i of its second half.
            data = data.unflatten(0, (-1, 2, head_dim(self._config) // 2)).transpose(1, 2)
        if entry.name == RANK_HEAD:
            # In every type, bytes of zero are weights of zero.
            rows = [torch.zeros_like(data[0]) if token is None else data[token] for token in self.header.rank_tokens]
            data = torch.stack(rows)
        return as_bytes(data)

    def _read_part(self, entry: GgufTensor, path: str) -> Tensor:
        """The data that one module gives to a GGUF tensor. A tensor of experts has one such part for each expert."""
        key = f"{path}.{entry.leaf}"
        if entry.leaf == "scale":
            return 1 / self._layers[path].read()[1]["weight_global_scale"]
        if entry.kind not in ggml_types.FLOAT_TYPES.values():
            return self._repack(entry, path)
        if entry.kind != "F32":
            return self._weights.read(key)
        tensor = self._weights.stored(key).float()
        is_norm = entry.name.endswith("norm.weight")
        return self._row.norm(self._config, entry.name, tensor) if self._row.norm and is_norm else tensor

    def _repack(self, entry: GgufTensor, path: str) -> Tensor:
        """The GGML blocks of one packed layer. A layer whose scales do not fit float16 is refused."""
        scheme, tensors = self._layers[path].read()
        data, change = ggml_types.pack(entry.kind, scheme, tensors, entry.shape[-1])
        if not change <= _MAX_CHANGE:
            raise UnsupportedError(
                f"The scales of {path} are outside the range of float16, in which GGUF holds them. "
                "Quantize the dense model again, with this layer in the recipe's `ignore`."
            )
        if entry.name != RANK_HEAD:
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
