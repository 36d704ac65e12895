"""Settings and state of the whole process: the `HF_QUANT_DISABLE` switch, and whether transformers is supported.

This module is imported along with transformers, so it imports nothing heavy.
"""

import os

from hf_quant_plugin.errors import UnsupportedError

#: The private names of transformers that the plugin needs, and that the installed release lacks or has changed.
moved_names: list[str] = []


def is_disabled() -> bool:
    """Whether `HF_QUANT_DISABLE` is set, which leaves a load to transformers unless an HfQuantConfig is passed."""
    return os.environ.get("HF_QUANT_DISABLE", "").lower() not in ("", "0", "false", "no")


def require_supported_transformers() -> None:
    """Raise UnsupportedError if the installed transformers has changed a private name that the plugin needs."""
    # Importing this module runs the check that fills `moved_names`.
    import transformers.modeling_utils

    if moved_names:
        raise UnsupportedError(
            f"hf-quant-plugin does not work with transformers {transformers.__version__}, in which "
            f"{', '.join(moved_names)} changed. Upgrade the plugin, or install an earlier transformers. "
            "HF_QUANT_DISABLE=1 leaves quantized checkpoints to the stock loader."
        )
