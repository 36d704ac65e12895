"""The model type `hf-quant` for lm-evaluation-harness. This package is installed as `hf_quant_lm_eval`.

The harness's own `hf` type passes a stock quantization config, which sends a checkpoint to the stock loader.
"""

import sys


def register() -> None:
    """Make `model="hf-quant"` known to the harness."""
    from lm_eval.api.registry import model_registry
    from lm_eval.models import MODEL_MAPPING  # noqa: F401 (its own types load only into an empty registry)

    if "hf-quant" not in model_registry:
        model_registry.register("hf-quant", target=f"{__name__}.model:PackedLM")


def main() -> None:
    """Run the harness's command line, with the model type `hf-quant` added."""
    try:
        from lm_eval.__main__ import cli_evaluate
    except ModuleNotFoundError as error:
        sys.exit(f"error: {error}. Install hf-quant-plugin with its lm-eval extra.")
    register()
    cli_evaluate()
