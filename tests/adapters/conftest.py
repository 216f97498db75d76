import pytest

import mortise
from tests.harness import SIMD


@pytest.fixture
def installed():
    mortise.install([SIMD])
    yield
    mortise.uninstall()
