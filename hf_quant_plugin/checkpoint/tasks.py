"""What a model is for, which decides how it is measured and how its card shows its use."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

from hf_quant_plugin.checkpoint.auxiliary import all_files
from hf_quant_plugin.checkpoint.sentence_modules import parse_modules, pooling_modes
from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.checkpoint.tensors import open_files
from hf_quant_plugin.errors import CheckpointError, UnsupportedError
from hf_quant_plugin.modeling.embeddings import language_model
from hf_quant_plugin.utils.files import read_json

#: Distributions over tokens, those of a decoder that follows an encoder, labels, scores, or vectors.
Kind = Literal["tokens", "decoder", "labels", "scores", "embeddings"]


@dataclass(frozen=True)
class Task:
    kind: Kind = "tokens"
    #: The folders of the sentence-transformers modules that follow the model, by their classes' names.
    steps: tuple[tuple[str, Path], ...] = ()

    @classmethod
    def of(cls, model: Any, source: CheckpointSource | None = None) -> "Task":
        steps, model = _steps(source) if source else (), language_model(model)
        name, config = type(model).__name__, getattr(model, "config", None)
        if any(step == "Pooling" for step, _ in steps):
            return cls("embeddings", steps)
        if name.endswith("Classification"):
            is_score = config.num_labels == 1 or getattr(config, "problem_type", None) == "regression"  # type: ignore[union-attr]
            return cls("scores" if is_score else "labels")
        if name.endswith("ForQuestionAnswering") and not model.can_generate():
            return cls("labels")
        if config is not None and model.can_generate():
            return cls("decoder" if config.is_encoder_decoder else "tokens")
        bare = MODEL_MAPPING_NAMES.get(getattr(config, "model_type", ""), ())
        is_bare = name in ([bare] if isinstance(bare, str) else bare) or name.endswith(
            ("EncoderModel", "WithProjection")
        )
        return cls("embeddings" if is_bare else "tokens")

    @property
    def scores_rows(self) -> bool:
        """Whether a row gives one result, so that many short rows say more than a few long ones."""
        return self.kind in ("labels", "scores", "embeddings")

    def output(self, output: Any, mask: Tensor | None, causal: bool) -> Tensor:
        """The part of a model's output that is compared: logits, scores or vectors."""
        if self.kind == "embeddings":
            return self._embed(output, mask, causal)
        if getattr(output, "start_logits", None) is not None:
            return torch.stack([output.start_logits, output.end_logits], 1)
        if not isinstance(logits := getattr(output, "logits", None), Tensor):
            raise UnsupportedError("the model gives neither logits nor embeddings, so it has no predictions to compare")
        return logits

    def _embed(self, output: Any, mask: Tensor | None, causal: bool) -> Tensor:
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
        modes = pooling_modes(read_json(pooling / "config.json")) if pooling else ["lasttoken" if causal else "mean"]
        pooled = torch.stack([torch.cat([_pool(row, mode) for mode in modes]) for row in rows])
        for step, folder in self.steps:
            if step == "Dense":
                pooled = _dense(pooled, folder)
            elif step == "Normalize":
                pooled = nn.functional.normalize(pooled)
        return pooled


def _steps(source: CheckpointSource) -> tuple[tuple[str, Path], ...]:
    with suppress(OSError, ValueError, TypeError, KeyError, RecursionError):
        if (path := source.file("modules.json")) is not None:
            homes = {name.rpartition("/")[0] for name in all_files(source.folder)}
            modules = parse_modules(path.read_bytes())
            return tuple((m.class_name, source.folder / (m.path if m.path in homes else "-")) for m in modules)
    return ()


def _pool(states: Tensor, mode: str) -> Tensor:
    """`states` are one row's `[tokens, width]`."""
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
    name = str(read_json(folder / "config.json").get("activation_function", "Tanh")).rpartition(".")[2]
    weights = [folder / file for file in ("model.safetensors", "pytorch_model.bin") if (folder / file).is_file()]
    if name not in ("Identity", *nn.modules.activation.__all__) or not weights:
        raise UnsupportedError(f"its {folder.name} module has no weights, or an unknown activation")
    tensors = {key: stored.read().to(vectors) for key, stored in open_files(weights[:1]).items()}
    try:
        return getattr(nn, name)()(nn.functional.linear(vectors, tensors["linear.weight"], tensors.get("linear.bias")))
    except (KeyError, TypeError, RuntimeError) as error:
        raise CheckpointError(f"{folder} does not fit the model ({error!s:.200}). Download it again.") from None
