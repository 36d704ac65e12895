"""A folder that holds a model's config and no weights, which is enough to plan a run."""

from functools import cached_property
from pathlib import Path

from hf_quant_plugin.checkpoint.source import CheckpointSource


class ConfigOnlySource(CheckpointSource):
    """A folder without weights, which answers like a repository whose weights and headers are not downloaded."""

    @classmethod
    def if_weightless(cls, source: CheckpointSource) -> CheckpointSource:
        """A ConfigOnlySource if `source` is a folder with a config and no weight file, and otherwise `source`."""
        if source.hub_id or source.fallback or not source.raw_config or source.has_weights:
            return source
        return cls(source.name, trust_remote_code=source.trust_remote_code)

    @cached_property
    def weight_files(self) -> list[Path]:
        """An empty list, since the folder has no weights."""
        return []

    def headers(self) -> None:
        """Always None, since the folder has no tensors whose shapes could be read."""
        return
