#!/usr/bin/env bash
# Builds the wheel for Windows, installs it in a Windows Python under Wine, and runs that Python:
#     wine.sh PYTHON [ARGUMENTS OF THE WINDOWS PYTHON]
# PYTHON is the development environment's. Needs micromamba, wine and gcc-mingw-w64-x86-64.
set -euo pipefail
python=$1
root=$PWD/build/wine
home="$root/Pythön 3"  # Users' paths have spaces and accents.
install=("$python" -m pip install -q --disable-pip-version-check --only-binary :all:
    --platform win_amd64 --python-version 3.12)
export WINEPREFIX=$root/prefix WINEDEBUG=-all WINEPATH="$home/Library/bin" LC_ALL=C.UTF-8
export WINEDLLOVERRIDES='winedbg.exe=d;mscoree=d;mshtml=d'
unset PYTHONDONTWRITEBYTECODE MORTISE_CACHE_DIR

wheel=$("$python" -m tests.install.wheels windows "$root/dist")
if [[ ! -e $root/ready ]]; then
    rm -rf "$home" "$root/conda"
    micromamba create -qy -p "$root/conda" -c conda-forge --platform win-64 python=3.12
    mv "$root/conda" "$home"
    "${install[@]}" --target "$home/Lib/site-packages" "$wheel" \
        colorama hypothesis 'ml_dtypes==0.6.*' 'onnx==1.24.*' pytest pytest-xdist
    # Wine 8 lacks a function that _wmi calls, and the library from which Rust takes random bytes.
    rm "$home/DLLs/_wmi.pyd"
    x86_64-w64-mingw32-gcc -shared -x c -o "$home/bcryptprimitives.dll" - -ladvapi32 <<'END'
char SystemFunction036(void *, unsigned);
int ProcessPrng(void *bytes, unsigned long long count) { return SystemFunction036(bytes, count); }
END
    wine winecfg -v win10 </dev/null 2>&1 | cat
    touch "$root/ready"
fi
"${install[@]}" --no-deps --no-compile --upgrade --target "$home/Lib/site-packages" "$wheel"
# Python crashes with Wine's own runtime libraries, but Wine's cmd.exe has no others.
WINEDLLOVERRIDES+=';ucrtbase,msvcp140,msvcp140_1,vcruntime140,vcruntime140_1=n,b'
wine "$home/python.exe" "${@:2}" </dev/null 2>&1 | cat  # Python cannot use Wine's other streams.
