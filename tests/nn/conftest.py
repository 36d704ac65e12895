from functools import partial

import pytest
from support.fusing import module_calls, unfused_calls


@pytest.fixture
def unfused():
    """A function that counts how often a model's blocks have run their own code since the function was last called."""
    with module_calls() as called:
        yield partial(unfused_calls, called=called)
