"""The GPTQ column loop in C, against the one in torch."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.kernel_cases import GRIDS, random_columns

from hf_quant_plugin.errors import FallbackWarning
from hf_quant_plugin.formats.presets import PRESETS
from hf_quant_plugin.kernels import native
from hf_quant_plugin.make.algorithms import column_loop

pytestmark = pytest.mark.skipif(native.MISSING, reason="needs the C extension")


@pytest.mark.parametrize("isa", native.instruction_sets())
@given(st.sampled_from(GRIDS), st.integers(1, column_loop.MAX_BLOCK_COLUMNS), st.integers(1, 150))
def test_c_gives_the_codes_of_torch(isa, grid, columns, rows):
    arguments = random_columns(grid, columns, rows)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(native, "choose_isa", lambda: isa)
        assert all(map(torch.equal, column_loop.in_c(*arguments), column_loop.in_torch(*arguments)))


@pytest.mark.parametrize("isa", native.instruction_sets())
@pytest.mark.parametrize("with_feedback", [False, True])
@pytest.mark.parametrize("grid", GRIDS)
def test_c_gives_the_losses_of_torch(isa, with_feedback, grid, monkeypatch):
    monkeypatch.setattr(native, "choose_isa", lambda: isa)
    wanted, reference, feedback, scale, zero_point, rounding = random_columns(grid, 16, 75)
    trials = scale[:5], None if zero_point is None else zero_point[:5]
    arguments = wanted, reference, feedback if with_feedback else None, torch.rand(16, 1), *trials, rounding
    torch.testing.assert_close(column_loop.scores_in_c(*arguments), column_loop.scores_in_torch(*arguments))


@pytest.mark.parametrize("index", [1, 2, 5])
def test_c_checks_the_sizes_of_trials(index):
    wanted, reference, feedback, scale, zero_point, grid = random_columns("W4A16_ASYM", 8, 9)
    arguments = [wanted, reference, feedback, wanted, scale, zero_point, grid]
    arguments[index] = arguments[index][1:]
    with pytest.raises(ValueError, match="do not match"):
        column_loop.scores_in_c(*arguments)


@pytest.mark.parametrize("index", range(1, 5))
def test_c_checks_every_size(index):
    arguments = list(random_columns("W4A16_ASYM", 8, 9))
    arguments[index] = arguments[index][1:]
    with pytest.raises(ValueError, match="do not match"):
        column_loop.in_c(*arguments)


def test_without_the_extension_torch_stands_in(monkeypatch):
    monkeypatch.setattr(native, "MISSING", "no compiler")
    monkeypatch.setattr(column_loop, "_fastest_loop", column_loop._fastest_loop.__wrapped__)
    arguments = random_columns("W4A16", 8, 9)
    with pytest.warns(FallbackWarning, match="no compiler"):
        codes, _ = column_loop.quantize_columns(*arguments[:-1], PRESETS["W4A16"].weights)
    assert torch.equal(codes, column_loop.in_torch(*arguments)[0])
