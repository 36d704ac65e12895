"""Texts for messages."""

import sys

import pytest

from hf_quant_plugin.utils.wording import command_text


@pytest.mark.parametrize(
    ("platform", "expected"),
    [
        ("linux", r"hf-quant push 'C:\out' 'my models' me/name"),
        ("win32", r'hf-quant push C:\out "my models" me/name'),
    ],
)
def test_a_command_is_quoted_for_the_platforms_shell(platform, expected, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        text = command_text(["hf-quant", "push", r"C:\out", "my models", "me/name"])
    assert text == expected
