"""What a user can set for a run or a push. Each option is declared here once, for the functions and the commands.

Importing this package does not import torch, so `hf-quant --help` can read it.
"""

from hf_quant_plugin.make.options.declaration import keyword_parameters, options_in, refuse_unknown, signature_with
from hf_quant_plugin.make.options.quantizing import METHODS, ROW_LENGTH, Options, QuantizeOptions

__all__ = [
    "METHODS",
    "ROW_LENGTH",
    "Options",
    "QuantizeOptions",
    "keyword_parameters",
    "options_in",
    "refuse_unknown",
    "signature_with",
]
