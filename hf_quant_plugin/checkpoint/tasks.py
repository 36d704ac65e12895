"""A model's task, which decides how the model is measured and how its card shows its use."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES
from transformers.utils import ModelOutput

from hf_quant_plugin.checkpoint.auxiliary import all_files
from hf_quant_plugin.checkpoint.sentence_modules import parse_modules, pooling_modes
from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.checkpoint.tensors import open_files
from hf_quant_plugin.errors import CheckpointError, UnsupportedError
from hf_quant_plugin.modeling.embeddings import language_model
from hf_quant_plugin.utils.files import read_json

#: What a model outputs: distributions over tokens, those of an encoder-decoder, labels, scores, or embedding vectors.
Kind = Literal["tokens", "decoder", "labels", "scores", "embeddings"]


@dataclass(frozen=True)
class Task:
    """The kind of output that a model gives, with the sentence-transformers modules that turn it into embeddings."""

    kind: Kind = "tokens"
    #: The class name and the folder of each sentence-transformers module, in order.
    steps: tuple[tuple[str, Path], ...] = ()

    @classmethod
    def of(cls, model: PreTrainedModel, source: CheckpointSource | None = None) -> "Task":
        """The task of a model, told from its class and from the sentence-transformers modules in its checkpoint."""
        steps = _steps(source) if source else ()
        model = language_model(model)
        name = type(model).__name__
        config = getattr(model, "config", None)
        if any(step == "Pooling" for step, _ in steps):
            return cls("embeddings", steps)
        if name.endswith("Classification"):
            is_score = model.config.num_labels == 1 or getattr(config, "problem_type", None) == "regression"
            return cls("scores" if is_score else "labels")
        if name.endswith("ForQuestionAnswering") and not model.can_generate():
            return cls("labels")
        if config is not None and model.can_generate():
            return cls("decoder" if config.is_encoder_decoder else "tokens")
        # A model without a head has the class that AutoModel gives, or is an encoder on its own.
        headless = MODEL_MAPPING_NAMES.get(getattr(config, "model_type", ""), ())
        if isinstance(headless, str):
            headless = (headless,)
        if name in headless or name.endswith(("EncoderModel", "WithProjection")):
            return cls("embeddings")
        return cls("tokens")

    @property
    def scores_rows(self) -> bool:
        """Whether the task gives one result for a whole row, so that many short rows say more than a few long ones."""
        return self.kind in ("labels", "scores", "embeddings")

    def output(self, output: ModelOutput, mask: Tensor | None, causal: bool) -> Tensor:
        """The part of a model's output that is compared: logits, scores or vectors."""
        if self.kind == "embeddings":
            return self._embed(output, mask, causal)
        if getattr(output, "start_logits", None) is not None:
            return torch.stack([output.start_logits, output.end_logits], 1)
        if not isinstance(logits := getattr(output, "logits", None), Tensor):
            raise UnsupportedError("the model gives neither logits nor embeddings, so it has no predictions to compare")
        return logits

    def _embed(self, output: ModelOutput, mask: Tensor | None, causal: bool) -> Tensor:
        """The embedding of each row: the model's own projection, or its hidden states after the pooling modules."""
        projected = [getattr(output, name, None) for name in ("text_embeds", "image_embeds")]
        if not self.steps and (vectors := [part for part in projected if part is not None]):
            return torch.cat(vectors)
        if not isinstance(states := getattr(output, "last_hidden_state", None), Tensor):
            raise UnsupportedError("the model gives neither logits nor embeddings, so it has no predictions to compare")
        states = states if states.dim() == 3 else states.flatten(2).mT
        kept = mask.bool().to(states.device) if mask is not None and mask.shape == states.shape[:2] else None
        rows = [row if kept is None else row[kept[index]] for index, row in enumerate(states)]
        # Without a pooling of its own, a model gets the one that sentence-transformers would give it.
        pooling = next((folder for step, folder in self.steps if step == "Pooling"), None)
        if pooling is not None:
            modes = pooling_modes(read_json(pooling / "config.json"))
        else:
            modes = ["lasttoken" if causal else "mean"]
        pooled = torch.stack([torch.cat([_pool(row, mode) for mode in modes]) for row in rows])
        for step, folder in self.steps:
            if step == "Dense":
                pooled = _dense(pooled, folder)
            elif step == "Normalize":
                pooled = nn.functional.normalize(pooled)
        return pooled


def _steps(source: CheckpointSource) -> tuple[tuple[str, Path], ...]:
    """The class name and the folder of each sentence-transformers module of a checkpoint.

    A module without files gets a folder that does not exist. An unreadable modules.json gives no modules.
    """
    with suppress(OSError, ValueError, TypeError, KeyError, RecursionError):
        if (path := source.file("modules.json")) is not None:
            homes = {name.rpartition("/")[0] for name in all_files(source.folder)}
            modules = parse_modules(path.read_bytes())
            return tuple((m.class_name, source.folder / (m.path if m.path in homes else "-")) for m in modules)
    return ()


def _pool(states: Tensor, mode: str) -> Tensor:
    """One row's embedding, pooled from its `[tokens, width]` hidden states by a mode of sentence-transformers."""
    places = torch.arange(1, len(states) + 1, device=states.device)[:, None]
    pooled = {
        "cls": states[0],
        "max": states.amax(0),
        "mean": states.mean(0),
        "mean_sqrt_len_tokens": states.sum(0) / len(states) ** 0.5,
        "weightedmean": (states * places).sum(0) / places.sum(),
        "lasttoken": states[-1],
    }
    if str(mode) not in pooled:
        raise UnsupportedError(f"the pooling mode {mode!r:.40} is unknown")
    return pooled[mode]


def _dense(vectors: Tensor, folder: Path) -> Tensor:
    """The output of the sentence-transformers Dense module in `folder` for these vectors."""
    name = str(read_json(folder / "config.json").get("activation_function", "Tanh")).rpartition(".")[2]
    weights = [folder / file for file in ("model.safetensors", "pytorch_model.bin") if (folder / file).is_file()]
    if name not in ("Identity", *nn.modules.activation.__all__) or not weights:
        raise UnsupportedError(f"its {folder.name} module has no weights, or an unknown activation")
    tensors = {key: stored.read().to(vectors) for key, stored in open_files(weights[:1]).items()}
    try:
        return getattr(nn, name)()(nn.functional.linear(vectors, tensors["linear.weight"], tensors.get("linear.bias")))
    except (KeyError, TypeError, RuntimeError) as error:
        raise CheckpointError(f"{folder} does not fit the model ({error!s:.200}). Download it again.") from None
