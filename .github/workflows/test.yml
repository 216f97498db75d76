name: Test
on: [push, pull_request]
permissions:
  contents: read

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-latest, windows-latest, macos-latest]
        python: ["3.11", "3.14"]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 45
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Build the wheel, with the plugin's library
        run: pipx run build --wheel
      - name: Make it a manylinux wheel
        if: runner.os == 'Linux'
        run: |
          python -m pip install auditwheel patchelf
          auditwheel repair --wheel-dir repaired dist/*.whl
          rm -r dist
          mv repaired dist
      - name: Install it
        run: python -m pip install "$(ls dist/*.whl)[dev]"
      - name: Test it
        run: >-
          python -m pytest -q -n auto tests/adapters tests/cli tests/providers/simd tests/runtime
          tests/system/test_other_systems.py
      - uses: actions/upload-artifact@v4
        if: matrix.python == '3.11'
        with:
          name: wheel-${{ matrix.system }}
          path: dist/*.whl
