import pytest
from support.hub import base, cli, data, hub, no_plot, packed, real_plot  # noqa: F401


@pytest.fixture(autouse=True)
def few_rows_to_measure(monkeypatch):
    """Measures each push on 2 rows in place of 16. How the rows are chosen is tested with the evaluation."""
    monkeypatch.setattr("hf_quant_plugin.make.evaluation.samples.ROWS", 2)
