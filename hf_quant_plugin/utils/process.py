"""Settings and state of the whole process. This is imported along with transformers, so it stays light."""

import os

from hf_quant_plugin.errors import UnsupportedError

#: The private names of transformers that the plugin needs, and that this release of it lacks or has changed.
moved_names: list[str] = []


def is_disabled() -> bool:
    """Whether `HF_QUANT_DISABLE` leaves every checkpoint to transformers, unless an HfQuantConfig is passed."""
    return os.environ.get("HF_QUANT_DISABLE", "").lower() not in ("", "0", "false", "no")


def require_supported_transformers() -> None:
    import transformers.modeling_utils

    if moved_names:
        raise UnsupportedError(
            f"hf-quant-plugin does not work with transformers {transformers.__version__}, in which "
            f"{', '.join(moved_names)} changed. Upgrade the plugin, or install an earlier transformers. "
            "HF_QUANT_DISABLE=1 leaves quantized checkpoints to the stock loader."
        )
