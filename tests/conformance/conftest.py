MARKERS = {"test_suite.py": "conformance", "test_takeover.py": "takeover"}


def pytest_ignore_collect(collection_path, config):
    """Even listing the suite's cases takes ten seconds, so it waits until they are asked for."""
    marker, marks = MARKERS.get(collection_path.name), config.option.markexpr
    return True if marker and (marker not in marks or marks.startswith("not ")) else None
