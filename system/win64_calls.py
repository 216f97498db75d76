"""Machine code that adapts calls between Windows' x86-64 convention and System V's.

                   arguments            preserved beside rbx, rbp and r12 to r15
    System V       rdi, rsi, rdx, rcx   nothing
    Windows        rcx, rdx, r8, r9     rdi, rsi, xmm6 to xmm15; the caller leaves 32 free bytes

Floats lie in xmm0 and xmm1 under both, as long as a function takes no integers with them.
"""

import struct

_STORE, _LOAD = 0x11, 0x10
_PRESERVED_VECTORS = range(6, 16)


def calling_windows(address: int) -> bytes:
    """A System V function that passes its arguments on to the Windows function there."""
    return b"".join(
        [
            bytes.fromhex("4989c9 4989d0"),  # mov r9, rcx; mov r8, rdx
            bytes.fromhex("4889f2 4889f9"),  # mov rdx, rsi; mov rcx, rdi
            bytes.fromhex("4883ec28"),  # sub rsp, 40
            _call(address),
            bytes.fromhex("4883c428 c3"),  # add rsp, 40; ret
        ]
    )


def calling_system_v(address: int) -> bytes:
    """A Windows function that passes its arguments on to the System V function there."""
    return b"".join(
        [
            bytes.fromhex("57 56 4881eca8000000"),  # push rdi; push rsi; sub rsp, 168
            *(_move_vector(_STORE, number) for number in _PRESERVED_VECTORS),
            bytes.fromhex("4889cf 4889d6"),  # mov rdi, rcx; mov rsi, rdx
            bytes.fromhex("4c89c2 4c89c9"),  # mov rdx, r8; mov rcx, r9
            _call(address),
            *(_move_vector(_LOAD, number) for number in _PRESERVED_VECTORS),
            bytes.fromhex("4881c4a8000000 5e 5f c3"),  # add rsp, 168; pop rsi; pop rdi; ret
        ]
    )


def _call(address: int) -> bytes:
    return b"\x48\xb8" + struct.pack("<Q", address) + b"\xff\xd0"  # mov rax, address; call rax


def _move_vector(opcode: int, number: int) -> bytes:
    """`movups` between the register and its 16 bytes on the stack."""
    offset = 16 * _PRESERVED_VECTORS.index(number)
    operands = struct.pack("<BBI", 0x84 | number % 8 << 3, 0x24, offset)
    return b"\x44" * (number >= 8) + bytes([0x0F, opcode]) + operands
