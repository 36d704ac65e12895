"""The patch of the loop in which `generate` picks one token after another."""

from typing import Any

from hf_quant_plugin.patches.wrapping import Original, Patch


def _sample(original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Bind a packed model on a CPU once for all its tokens, and give it faster logits processors.

    transformers looks this loop up on the model's class, which programs compare, so a packed model cannot have its own.
    """
    if getattr(model, "hf_quantizer", None) is not None:
        from hf_quant_plugin.nn import generation

        if generation.is_accelerated(model):
            return generation.sample(original, model, *args, **kwargs)
    return original(model, *args, **kwargs)


#: If this target has moved, each token is a call of the model, which is just as right.
SAMPLING = Patch(
    "transformers.generation.utils:GenerationMixin._sample",
    _sample,
    "input_ids logits_processor stopping_criteria generation_config",
)
