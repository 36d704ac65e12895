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
    """The Hub repositories that a model was made from."""

    #: The ids of all repositories that the weights come from.
    repositories: list[str] = field(default_factory=list)
    #: The repositories and branches of the dense model and the adapter, which no push may replace.
    inputs: list[tuple[str, str]] = field(default_factory=list)

    @classmethod
    def of(cls, provenance: Provenance, others: Iterable[str] = ()) -> Self:
        """The origins that a provenance records. `others` are the ids of further repositories that the weights come
        from.
        """
        dense: list[CheckpointSource | None] = [provenance.base]
        if provenance.source is not None and not provenance.source.is_quantized:
            dense.append(provenance.source)
        dense += [source.base for source in dense if isinstance(source, AdapterSource)]
        inputs = []
        for source in dense:
            if source is not None and source.hub_id:
                inputs += [(source.hub_id, "main"), (source.hub_id, source.revision or "main")]
        if (report := provenance.report) is not None:
            inputs += [(name, "main") for name in (report.base_model, report.merged_into) if name]
        return cls(list(dict.fromkeys([*provenance.repositories, *others])), inputs)

    def has_input(self, repo_id: str, branch: str) -> bool:
        """Whether this branch holds the dense model or the adapter that the model was made from."""
        return any((name.lower(), revision) == (repo_id.lower(), branch) for name, revision in self.inputs)

    def reason_for_privacy(self, api: HfApi) -> str | None:
        """The reason why the model must stay private, or None if all its origins are known to be public."""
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
