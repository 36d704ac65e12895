"""Faster versions of what surrounds the packed layers: the head and other Linears, RMSNorm, blocks and decoders.

With packed Linears, these are much of a token's time on a CPU. Modules keep their tensors, names and hooks. They get
a subclass whose `forward` tries the C kernel, and otherwise (another device, gradients, tracing) is the original.
"""

from typing import Any

from torch import Tensor, nn

from hf_quant_plugin.kernels import c_dense, native
from hf_quant_plugin.nn.block import is_decoder_block, set_fused
from hf_quant_plugin.nn.cache_buffer import grow_caches_in_place
from hf_quant_plugin.nn.decoder import is_stack, set_decoder
from hf_quant_plugin.nn.known_code import is_known_code
from hf_quant_plugin.nn.linear import PackedLinear
from hf_quant_plugin.nn.norms import matching_norm
from hf_quant_plugin.nn.subclasses import is_patched, original_class, set_fast_function


def _linear(module: nn.Linear, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """The fast `forward` of a dense Linear."""
    if len(args) != 1 or kwargs or is_patched(module):
        return None
    return c_dense.linear(args[0], module.weight, module.bias)


def accelerate_dense(model: nn.Module, backend: str, fuse_blocks: bool = True) -> None:
    """Make the model's unquantized parts use the C kernels, or undo that for "reference" or without `fuse_blocks`."""
    enabled = fuse_blocks and backend != "reference" and not native.MISSING
    for module in model.modules():
        original = original_class(module)
        if original is nn.Linear:
            set_fast_function(module, _linear if enabled and is_known_code(nn.Linear.forward) else None)
        elif type(module) is PackedLinear and module.bias is not None and not module.bias.is_contiguous():
            # The biases of gpt-oss's experts are interleaved, and the C code reads them in place.
            module.bias.data = module.bias.data.contiguous()
        elif original.__name__.endswith(("RMSNorm", "T5LayerNorm")):
            set_fast_function(module, matching_norm(module) if enabled else None)
        elif is_decoder_block(module):
            set_fused(module, enabled)
        elif module is not model and is_stack(module):
            # The class of the model itself stays, since programs compare it.
            set_decoder(module, enabled)
    grow_caches_in_place(model, enabled)
