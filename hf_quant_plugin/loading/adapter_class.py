"""Finding the class of base model that an adapter was trained on. The layers' names and the head depend on it."""

import copy
from contextlib import suppress
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from hf_quant_plugin.checkpoint.adapter_source import AdapterSource
from hf_quant_plugin.checkpoint.tensors import open_files
from hf_quant_plugin.modeling.blocks import ancestors
from hf_quant_plugin.utils.files import read_json

#: The Auto class for each `task_type` of PEFT.
_TASK_CLASSES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}


def adapters_class(source: AdapterSource, saved_class: Any) -> Any:
    """The class to load an adapter's base with. `saved_class` is the one that the base was saved from.

    An adapter records a class or a task. A task may have been trained on the saved class too, as with the text model
    of a vision model, so the adapter's keys decide between the two.
    """
    settings = read_json(source.adapter_files[0])
    config = source.base.config
    recorded = settings.get("auto_mapping")
    named: Any = None
    if isinstance(recorded, dict):
        named = getattr(transformers, str(recorded.get("base_model_class")), None)
    if getattr(named, "config_class", None) is type(config) and issubclass(named, PreTrainedModel):
        return named
    auto = getattr(transformers, _TASK_CLASSES.get(str(settings.get("task_type")), "AutoModelForCausalLM"))
    if type(config) not in auto._model_mapping or auto._model_mapping[type(config)] is saved_class:
        return saved_class
    keys = [key.removeprefix("base_model.model.") for key in open_files(source.adapter_files[1:])]
    if settings.get("task_type") in ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS"):
        return auto
    # On equal counts the saved class wins, because transformers renames the keys of older releases for it.
    return auto if _count_known(auto, config, keys) > _count_known(saved_class, config, keys) else saved_class


def _count_known(cls: Any, config: PreTrainedConfig, keys: list[str]) -> int:
    """The number of an adapter's keys that lie in a layer of a model of the class `cls`, which may be an Auto class."""
    with suppress(Exception), torch.device("meta"):  # A constructor may need more than its config, or a real device.
        model = getattr(cls, "from_config", cls)(copy.deepcopy(config))
        layers = {name for name, module in model.named_modules() if not module._modules}
        return sum(not layers.isdisjoint(ancestors(key)) for key in keys)
    return 0
