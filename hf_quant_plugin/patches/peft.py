"""Applying the patches of PEFT, with a warning for each one whose target has changed.

PEFT has no registration for a quantization backend, and no hook on the loading or saving of an adapter's tensors. Like
the patches of transformers, these import the rest of the package when they need it.
"""

import warnings
from types import ModuleType

from hf_quant_plugin.errors import FallbackWarning
from hf_quant_plugin.patches import peft_folds, peft_packed
from hf_quant_plugin.patches.wrapping import has_moved, patch, patch_everywhere, short_name
from hf_quant_plugin.utils import process


def patch_peft(peft: ModuleType) -> None:
    """Apply the patches whose targets have the expected signatures, and warn of the others. Runs only once."""
    if vars(peft).get("_hf_quant_patched"):
        return
    vars(peft)["_hf_quant_patched"] = True
    failed = []
    for target, wrapper, parameters in (*peft_folds.PATCHES, *peft_packed.PATCHES):
        if has_moved(target, parameters) or not patch_everywhere(target, wrapper):
            failed.append(short_name(target))
    # This function is transformers' own, so only PEFT's reference to it is replaced.
    target, wrapper, parameters = peft_packed.CONVERSIONS_PATCH
    if has_moved(target, parameters):
        patch("peft:PeftModel.load_adapter", peft_packed.refuse_split_experts)
        failed.append(short_name(target))
    else:
        patch(target, wrapper)
    if failed and not process.is_disabled():
        message = (
            f"hf-quant-plugin cannot patch {', '.join(failed)} in PEFT {peft.__version__}, so adapters may be wrong on "
            "packed models and on models with folded scales. Upgrade both packages, or install an earlier PEFT."
        )
        warnings.warn(message, FallbackWarning, stacklevel=2)
