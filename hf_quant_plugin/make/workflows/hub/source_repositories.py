"""The Hub repositories that a model was made from, which decide where it may be pushed."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

from huggingface_hub import HfApi

from hf_quant_plugin.checkpoint.adapter_source import AdapterSource
from hf_quant_plugin.checkpoint.provenance import Provenance
from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.make.workflows.hub.failures import CLIENT_ERRORS


@dataclass(frozen=True)
class Origins:
    repositories: list[str] = field(default_factory=list)
    #: The repositories and branches of the dense model and the adapter, which no push may replace.
    inputs: list[tuple[str, str]] = field(default_factory=list)

    @classmethod
    def of(cls, provenance: Provenance, others: Iterable[str] = ()) -> Self:
        """`others` are the ids of further repositories that the weights come from."""
        dense: list[CheckpointSource | None] = [provenance.base]
        if provenance.source is not None and not provenance.source.is_quantized:
            dense.append(provenance.source)
        dense += [source.base for source in dense if isinstance(source, AdapterSource)]
        inputs = [(s.hub_id, branch) for s in dense if s and s.hub_id for branch in ("main", s.revision or "main")]
        if (report := provenance.report) is not None:
            inputs += [(name, "main") for name in (report.base_model, report.merged_into) if name]
        return cls(list(dict.fromkeys([*provenance.repositories, *others])), inputs)

    def has_input(self, repo_id: str, branch: str) -> bool:
        return any((name.lower(), revision) == (repo_id.lower(), branch) for name, revision in self.inputs)

    def reason_for_privacy(self, api: HfApi) -> str | None:
        """Why the model must stay private, or None if all these repositories are known to be public."""
        for name in self.repositories:
            try:
                private = api.model_info(name).private
            except CLIENT_ERRORS:
                private = None
            if private:
                return f"the model comes from {name}, which is private"
            if private is None:
                return f"the model comes from {name}, which the Hub does not show to be public"
        return None
