import json

import pytest

from mortise.providers.opencl.tuning.files import entry_of
from mortise.providers.opencl.tuning.rules import Rule
from tests.harness import OPENCL


@pytest.fixture
def forced(tmp_path):
    """`forced(product=config)` is the provider, with that variant wherever its limits allow."""

    def request(*, options=(), **configs):
        rules = [entry_of(Rule(operation, config)) for operation, config in configs.items()]
        path = tmp_path / "heuristics.json"
        path.write_text(json.dumps({"version": 1, "rules": rules}))
        return OPENCL, {"heuristics_file": path, **dict(options)}

    return request
