"""Reading the small files beside a model's weights, from which a GGUF file takes settings."""

import json
from typing import Any

from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.errors import CheckpointError


class SideFiles:
    """The auxiliary files of a checkpoint. A model that was made in memory has no source, and so has none.

    These are the files that a quantized copy gets, so a check before calibration sees what the export will see.
    """

    def __init__(self, source: CheckpointSource | None) -> None:
        self.source = source
        self._contents = source.auxiliary() if source is not None else {}

    def __contains__(self, name: str) -> bool:
        return name in self._contents

    def __getitem__(self, name: str) -> bytes:
        return self._contents[name]

    def settings(self, name: str) -> dict[str, Any]:
        """The JSON object in one of the files. A missing file gives an empty one."""
        try:
            settings = json.loads(self._contents.get(name, "{}"))
        except (ValueError, RecursionError) as error:
            raise self.damaged(name, str(error)) from None
        if not isinstance(settings, dict):
            raise self.damaged(name, "it does not hold a JSON object")
        return settings

    def damaged(self, name: str, cause: str) -> CheckpointError:
        """The error for a file that cannot be read, with the cause."""
        owner = self.source.name if self.source else "the model"
        return CheckpointError(f"{name} of {owner} cannot be read ({cause:.200}). Download or write it again.")
