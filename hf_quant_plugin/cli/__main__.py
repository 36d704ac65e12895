"""The command as a module, for `torchrun -m hf_quant_plugin.cli` and `accelerate launch -m hf_quant_plugin.cli`."""

import sys

from hf_quant_plugin.cli import main

sys.exit(main())
