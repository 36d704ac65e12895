"""The patches that training a packed model needs, of `Trainer` and of torch's DistributedDataParallel."""

import inspect
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from hf_quant_plugin.errors import UnsupportedError
from hf_quant_plugin.loading.model_state import has_packed_layers, is_packed_layer, packed_models_in
from hf_quant_plugin.patches.wrapping import Original, patch

if TYPE_CHECKING:
    from transformers import Trainer


def patch_trainer(_: ModuleType) -> None:
    """Patch `Trainer.train` to refuse a packed model that has no adapter."""
    patch("transformers.trainer:Trainer.train", _train)


def patch_data_parallel(_: ModuleType) -> None:
    """Patch DistributedDataParallel to send packed weights to the other ranks only once."""
    patch("torch.nn.parallel:DistributedDataParallel.__init__", _start_data_parallel)


def _train(original: Original, trainer: "Trainer", *args: Any, **kwargs: Any) -> Any:
    """Run `Trainer.train`, unless the model is packed and has no adapter.

    transformers' own refusal, by `HfQuantizer.is_qat_trainable`, is in `Trainer.__init__`, so it also forbids
    `evaluate` and `predict`.
    """
    if trainer.model is not None and _lacks_an_adapter(trainer.model):
        raise UnsupportedError(
            "The weights of a packed model cannot be trained, so this run would change only its norms and other "
            "dense tensors. Attach an adapter with peft.get_peft_model, or call model.dequantize() to train all "
            "the weights."
        )
    return original(trainer, *args, **kwargs)


def _lacks_an_adapter(model: nn.Module) -> bool:
    """Whether training would change only the few dense tensors of a packed model.

    A module that wraps a packed model, and has frozen all or part of it, may train layers of its own.
    """
    if any(getattr(module, "peft_config", None) for module in model.modules()):
        return False
    packed = filter(has_packed_layers, packed_models_in(model))
    return any(module is model or all(p.requires_grad for p in module.parameters()) for module in packed)


def _start_data_parallel(
    original: Original, wrapper: DistributedDataParallel, module: nn.Module, *args: Any, **kwargs: Any
) -> None:
    """Wrap a model in DistributedDataParallel, and send its packed weights to the other ranks once, as bytes.

    DistributedDataParallel would send them before every step, as it does all buffers, and fails on dtypes such as FP8.
    It reads the names of the buffers to skip from the outermost module, which may be PEFT's or the user's. So a packed
    model cannot list them on itself.
    """
    packed = _packed_buffers(module)
    if packed:
        ignored = {*getattr(module, "_ddp_params_and_buffers_to_ignore", ()), *packed}
        type(wrapper)._set_params_and_buffers_to_ignore_for_model(module, sorted(ignored))
    original(wrapper, module, *args, **kwargs)
    if inspect.signature(original).bind(wrapper, module, *args, **kwargs).arguments.get("init_sync", True):
        for tensor in packed.values():
            torch.distributed.broadcast(tensor.view(-1).view(torch.uint8), group=wrapper.process_group, group_src=0)


def _packed_buffers(model: nn.Module) -> dict[str, Tensor]:
    """The stored tensors of the model's packed layers, by their names in `named_buffers()`."""
    layers = [module for module in model.modules() if is_packed_layer(module)]
    stored = {id(tensor) for layer in layers for tensor in layer.stored_tensors().values()}
    return {name: tensor for name, tensor in model.named_buffers() if id(tensor) in stored}
