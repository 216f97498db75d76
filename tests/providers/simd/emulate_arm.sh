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
# These take long to emulate, and other tests run all that is particular to Arm in them.
portable=(
    test_gemm.py::test_every_height_of_tile_and_block\[neon-3101-67-float16
    test_{gemm,winograd}.py::test_the_thread_count_changes_no_bit
    test_instructions.py::test_blocks_that_follow_from_any_cache_size
    test_instructions.py::test_a_kernel_for_bytes_gives_exact_sums\[{widening,quadruples}
    test_instructions.py::test_a_kernel_for_floats_sums_in_float32\[{portable,pairs}
    test_instructions.py::test_a_kernel_takes_batches_windows_and_fed_operands\[pairs
)
qemu-aarch64 -L "$root/aarch64-conda-linux-gnu/sysroot" -E "LD_LIBRARY_PATH=$root/lib" \
    -E "PYTHONPATH=$PWD/build/tree:$root/packages" -E OPENBLAS_NUM_THREADS=1 \
    "$root/bin/python" -m pytest "${portable[@]/#/--deselect=tests/providers/simd/}" "${@:2}"
