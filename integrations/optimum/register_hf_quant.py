"""The command `optimum-cli hf-quant ...`.

This module is installed into optimum's namespace, and every call of optimum-cli imports it.
"""

import sys
from argparse import REMAINDER, ArgumentParser

from optimum.commands.base import BaseOptimumCLICommand, CommandInfo


class HfQuantCommand(BaseOptimumCLICommand):
    """The subcommand of optimum-cli that passes all its arguments on to `hf-quant`."""

    COMMAND = CommandInfo(name="hf-quant", help="Quantize, check and publish models with hf-quant-plugin.")

    @staticmethod
    def parse_args(parser: ArgumentParser) -> None:
        """Set up the parser to collect every argument as it is."""
        # With no option prefix that can be typed, argparse passes everything on, --help included.
        parser.prefix_chars = "\0"
        parser.add_argument("arguments", nargs=REMAINDER)

    def run(self) -> None:
        """Run `hf-quant` with the collected arguments, and exit with its status."""
        from hf_quant_plugin.cli import main

        sys.exit(main(self.args.arguments, prog="optimum-cli hf-quant"))


REGISTER_COMMANDS = [HfQuantCommand]
