"""Telling a layer that the requested class adds, such as a classifier, from one that the checkpoint has lost."""

import copy

import torch
import transformers
from torch import nn
from transformers import PreTrainedModel, initialization


def is_in_new_head(model: PreTrainedModel, name: str) -> bool:
    """Whether the model's tensor `name` is one that the class of the checkpoint does not have.

    Where `architectures` names no class of transformers, only the base model's tables, norms and convolutions are
    known to be old.
    """
    # Encoders are often saved without their pooler, which then belongs to the new head.
    if "pooler" in name:
        return True
    saved = _saved_model(model)
    if saved is None:
        return not _is_in_every_class(model, name)
    stored = {key.removeprefix(f"{saved.base_model_prefix}.") for key in saved.state_dict()}
    return name.removeprefix(f"{model.base_model_prefix}.") not in stored


def _saved_model(model: PreTrainedModel) -> PreTrainedModel | None:
    """A meta model of the class that the checkpoint was saved from, or None if transformers cannot build one."""
    try:
        cls = getattr(transformers, model.config.architectures[0])
        with torch.device("meta"), initialization.meta_device_safe_creation_ops():
            return cls._from_config(copy.deepcopy(model.config), attn_implementation="eager")
    except Exception:  # No class is named, it is remote code, or it does not take this config.
        return None


def _is_in_every_class(model: PreTrainedModel, name: str) -> bool:
    """Whether the tensor `name` is a table, norm or convolution of the base model, which no class leaves out."""
    path, _, leaf = name.rpartition(".")
    module = model.get_submodule(path)
    in_base_model = any(module is part for part in model.base_model.modules())
    return in_base_model and leaf == "weight" and not isinstance(module, nn.Linear)
