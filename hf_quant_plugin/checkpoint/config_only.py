"""A folder that holds a model's config and no weights, which is enough to plan a run."""

from functools import cached_property
from pathlib import Path

from hf_quant_plugin.checkpoint.source import CheckpointSource


class ConfigOnlySource(CheckpointSource):
    """It answers as a repository does whose weights are not yet downloaded and whose headers are out of reach."""

    @classmethod
    def if_weightless(cls, source: CheckpointSource) -> CheckpointSource:
        """`source`, as a ConfigOnlySource if it is a folder without any weight file."""
        if source.hub_id or source.fallback or not source.raw_config or source._weight_names(source.file):
            return source
        return cls(source.name, trust_remote_code=source.trust_remote_code)

    @cached_property
    def weight_files(self) -> list[Path]:
        return []

    def headers(self) -> None:
        return None
