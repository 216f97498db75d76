"""What a process does under a policy against executable memory. None of it can be undone."""

import ctypes
import errno
import gc
import mmap
import platform
import struct
import warnings

import numpy as np

import mortise
from tests.harness import OPENCL, SIMD, open_session, text_model

X = {"x": np.float32([-1, 2])}

_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _PR_SET_MDWE = 22, 38, 65
_MMAP_AND_MPROTECT = {"x86_64": (9, 10), "aarch64": (222, 226)}


class NoSuchPolicyError(Exception):
    pass


def _prctl(*arguments):
    words = map(ctypes.c_ulong, (*arguments, 0, 0, 0)[:5])
    if ctypes.CDLL(None).prctl(*words):
        raise NoSuchPolicyError


def _seccomp():
    """The filter of systemd's MemoryDenyWriteExecute, on kernels without a switch for it."""
    load, mask, equal, give = 0x20, 0x54, 0x15, 0x06
    call, protection, allow, refuse = 0, 32, 0x7FFF0000, 0x50000 | errno.EPERM
    forbidden = mmap.PROT_WRITE | mmap.PROT_EXEC, mmap.PROT_EXEC
    program = []
    for number, bits in zip(_MMAP_AND_MPROTECT[platform.machine()], forbidden, strict=True):
        program += [(load, 0, 0, call), (equal, 0, 4, number), (load, 0, 0, protection)]
        program += [(mask, 0, 0, bits), (equal, 0, 1, bits), (give, 0, 0, refuse)]
    program.append((give, 0, 0, allow))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    header = ctypes.create_string_buffer(struct.pack("HP", len(program), ctypes.addressof(code)))
    _prctl(_PR_SET_NO_NEW_PRIVS, 1)
    _prctl(_PR_SET_SECCOMP, 2, ctypes.addressof(header))


def forbid(policy):
    _seccomp() if policy == "seccomp" else _prctl(_PR_SET_MDWE, 1)


def leaky(slope):
    return text_model(f"(float[n] x) => (y) {{ y = LeakyRelu<alpha = {slope}>(x) }}")


def _outcome(session):
    """The first result, who computed it, and why Simd did not."""
    (y,) = session.run(None, X)
    (partition,) = session.get_placement().partitions
    return y[0], partition.provider, partition.nodes[0].reasons.get(SIMD)


def forbidden_midway(policy):
    """The outcomes of a session that has run, one that has not, and one that is opened later."""
    warnings.simplefilter("ignore", mortise.ProviderWarning)
    warm, cold = (open_session(SIMD, leaky(slope), fallback=True) for slope in (0.5, 0.25))
    warm.run(None, X)
    forbid(policy)
    later = mortise.InferenceSession(leaky(0.125).SerializeToString())
    outcomes = list(map(_outcome, (warm, cold, later)))
    del warm
    gc.collect()  # Unloading a kernel must not need executable memory either.
    return outcomes, SIMD in mortise.get_available_providers()


def forbidden_from_the_start(policy):
    """The outcomes of asking for Simd and for OpenCL, and the warnings."""
    forbid(policy)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        outcomes = [_outcome(open_session(p, leaky(0.5), fallback=True)) for p in (SIMD, OPENCL)]
    return outcomes, [str(warning.message) for warning in caught]


def plugin_when_forbidden(policy):
    import onnxruntime

    from mortise.adapters import plugin

    forbid(policy)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        onnxruntime.register_execution_provider_library("mortise", plugin.get_library_path())
        source = leaky(0.5).SerializeToString()
        session = onnxruntime.InferenceSession(source, providers=[SIMD, "CPUExecutionProvider"])
    return session.run(None, X)[0][0], session.get_providers(), str(caught[0].message)
