import os
from pathlib import Path

import matplotlib
import pytest
from hypothesis import settings

import anchor_hooks as ah
from helpers import ALL_MODELS, EACH_CLASS, EVERY_ADAPTER, shared, tiny_ngpt

matplotlib.use("agg")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def reference():
    """The folder of values from the SCA authors' own code, which is not part of this repository."""
    if not os.environ.get("ANCHOR_HOOKS_REFERENCE"):
        pytest.skip("ANCHOR_HOOKS_REFERENCE is not set")
    return Path(os.environ["ANCHOR_HOOKS_REFERENCE"])


@pytest.fixture
def ngpt():
    return tiny_ngpt()


@pytest.fixture(scope="session")
def anchored():
    return ah.load("either-t100", seed=0)


@pytest.fixture(params=EACH_CLASS)
def model(request):
    """One model of each TransformerLens class."""
    return shared(request.param)


@pytest.fixture(params=ALL_MODELS)
def any_model(request):
    return shared(request.param)


@pytest.fixture(params=EVERY_ADAPTER)
def each(request):
    """One model for each adapter, the one from outside the package included."""
    return shared(request.param)
