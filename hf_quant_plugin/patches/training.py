"""The patches that training a packed model needs, of `Trainer` and of torch's DistributedDataParallel."""

import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from hf_quant_plugin.errors import UnsupportedError
from hf_quant_plugin.patches.wrapping import patch


def _is_packed_layer(module: nn.Module) -> bool:
    # Importing PackedModule would import the kernels, which a dense model does not need.
    return hasattr(type(module), "stored_tensors")


def _lacks_an_adapter(model: nn.Module) -> bool:
    """Whether training would change only the few dense tensors of a packed model.

    A module that wraps a packed model, and has frozen all or part of it, may train layers of its own.
    """
    if any(getattr(module, "peft_config", None) for module in model.modules()):
        return False
    quantized = (module for module in model.modules() if "hf_quantizer" in vars(module))
    packed = (module for module in quantized if any(map(_is_packed_layer, module.modules())))
    return any(module is model or all(p.requires_grad for p in module.parameters()) for module in packed)


def _train(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """transformers refuses other quantized models in `Trainer.__init__`, which would also forbid `evaluate`."""
    if _lacks_an_adapter(trainer.model):
        raise UnsupportedError(
            "The weights of a packed model cannot be trained, so this run would change only its norms and other "
            "dense tensors. Attach an adapter with peft.get_peft_model, or call model.dequantize() to train all "
            "the weights."
        )
    return original(trainer, *args, **kwargs)


def _packed_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Return the stored tensors of the packed layers, by their names in `named_buffers()`."""
    layers: list[Any] = [module for module in model.modules() if _is_packed_layer(module)]
    stored = {id(tensor) for layer in layers for tensor in layer.stored_tensors().values()}
    return {name: tensor for name, tensor in model.named_buffers() if id(tensor) in stored}


def _start_data_parallel(
    original: Callable[..., None], wrapper: Any, module: nn.Module, *args: Any, **kwargs: Any
) -> None:
    """Send the packed weights to the other ranks once, as bytes.

    DistributedDataParallel would send them before every step, as it does all buffers, and fails on dtypes such as FP8.
    """
    packed = _packed_buffers(module)
    if packed:
        ignored = {*getattr(module, "_ddp_params_and_buffers_to_ignore", ()), *packed}
        type(wrapper)._set_params_and_buffers_to_ignore_for_model(module, sorted(ignored))
    original(wrapper, module, *args, **kwargs)
    if inspect.signature(original).bind(wrapper, module, *args, **kwargs).arguments.get("init_sync", True):
        for tensor in packed.values():
            torch.distributed.broadcast(tensor.view(-1).view(torch.uint8), group=wrapper.process_group, group_src=0)


def patch_trainer(_: ModuleType) -> None:
    patch("transformers.trainer:Trainer.train", _train)


def patch_data_parallel(_: ModuleType) -> None:
    patch("torch.nn.parallel:DistributedDataParallel.__init__", _start_data_parallel)
