"""`optimum-cli hf-quant ...`. Installed into optimum's namespace, and imported by every call of optimum-cli."""

import sys
from argparse import REMAINDER, ArgumentParser

from optimum.commands.base import BaseOptimumCLICommand, CommandInfo


class HfQuantCommand(BaseOptimumCLICommand):
    COMMAND = CommandInfo(name="hf-quant", help="Quantize, check and publish models with hf-quant-plugin.")

    @staticmethod
    def parse_args(parser: ArgumentParser) -> None:
        # With no option prefix that can be typed, argparse passes everything on, --help included.
        parser.prefix_chars = "\0"
        parser.add_argument("arguments", nargs=REMAINDER)

    def run(self) -> None:
        from hf_quant_plugin.cli import main

        sys.exit(main(self.args.arguments, prog="optimum-cli hf-quant"))


REGISTER_COMMANDS = [HfQuantCommand]
