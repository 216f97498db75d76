def pytest_ignore_collect(collection_path, config):
    """Even listing the suite's cases takes ten seconds, so it waits until they are asked for."""
    marks = config.option.markexpr
    is_asked_for = "conformance" in marks and not marks.startswith("not ")
    return True if collection_path.name == "test_suite.py" and not is_asked_for else None
