#!/usr/bin/env bash
# Runs pytest on an emulated AArch64 machine: emulate_arm.sh PYTHON [PYTEST ARGUMENTS]
# PYTHON is the development environment's. Needs micromamba, qemu-user and `make build/tree`.
set -euo pipefail
python=$1
root=$PWD/build/arm
if [[ ! -e $root/ready ]]; then
    micromamba create -qy -p "$root" -c conda-forge --platform linux-aarch64 \
        python=3.11 libstdcxx sysroot_linux-aarch64=2.28
    "$python" -m pip install -q --disable-pip-version-check --only-binary :all: \
        --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
        --platform manylinux_2_27_aarch64 --python-version 3.11 --target "$root/packages" \
        cffi hypothesis llvmlite ml_dtypes numpy onnx platformdirs pytest xxhash
    touch "$root/ready"
fi
qemu-aarch64 -L "$root/aarch64-conda-linux-gnu/sysroot" -E "LD_LIBRARY_PATH=$root/lib" \
    -E "PYTHONPATH=$PWD/build/tree:$root/packages" -E OPENBLAS_NUM_THREADS=1 \
    "$root/bin/python" -m pytest "${@:2}"
