import warnings

import pytest


@pytest.fixture(autouse=True)
def _no_silent_fallback(request):
    """A call that is left to transformers would pass every comparison with transformers."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "qops.generate leaves")
        yield
