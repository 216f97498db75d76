"""Links the ELF object of one function into machine code that runs at any address.

    | code | constants | a stub for each function of the C library that it calls |

A stub jumps to the address that follows it, which is all that the loader has to fill in. So a
compiled model can be loaded without LLVM.
"""

import struct
from collections.abc import Callable
from typing import NamedTuple

from mortise.compiler.kernel.llvm import ENTRY
from mortise.providers.simd.native.loader import MachineCode

_SYMBOL_TABLE, _RELOCATIONS, _IS_LOADED = 2, 4, 2
_ARM_PAGE_BITS = 12


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


_Fix = Callable[[int, int], int]
"""From the places of a symbol and of a 32-bit word, the bits that the word lacks."""


def _distance(goal: int, place: int) -> int:
    return (goal - place) & 0xFFFFFFFF


def _arm_branch(goal: int, place: int) -> int:
    return (goal - place) >> 2 & 0x3FFFFFF


def _arm_page(goal: int, place: int) -> int:
    pages = (goal >> _ARM_PAGE_BITS) - (place >> _ARM_PAGE_BITS)
    return (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5


def _arm_offset(scale: int) -> _Fix:
    return lambda goal, place: (goal & 0xFFF) >> scale << 10


class _Architecture(NamedTuple):
    alignment: int
    stub: bytes
    fixes: dict[int, _Fix]
    """By the number of the relocation, in the architecture's ELF supplement."""


_ARCHITECTURES = {
    62: _Architecture(
        alignment=64,
        stub=bytes.fromhex("ff2502000000 cccc"),  # jmp *2(%rip)
        fixes={2: _distance, 4: _distance},  # R_X86_64_PC32 and PLT32
    ),
    183: _Architecture(
        alignment=1 << _ARM_PAGE_BITS,  # Constants are addressed by their page.
        stub=bytes.fromhex("50000058 00021fd6"),  # ldr x16, .+8; br x16
        fixes={
            261: _distance,  # R_AARCH64_PREL32
            275: _arm_page,  # ADR_PREL_PG_HI21
            277: _arm_offset(0),  # ADD_ABS_LO12_NC
            282: _arm_branch,  # JUMP26
            283: _arm_branch,  # CALL26
            # LDST8_ABS_LO12_NC to LDST128_ABS_LO12_NC
            **{number: _arm_offset(n) for n, number in enumerate((278, 284, 285, 286, 299))},
        },
    ),
}


def link(elf: bytes) -> MachineCode:
    machine, table, count = struct.unpack_from("<18xH20xQ12xH", elf)
    architecture = _ARCHITECTURES[machine]
    headers = struct.iter_unpack("<IIQQQQIIQQ", elf[table : table + 64 * count])
    sections = list(map(_Section._make, headers))
    memory = bytearray()

    def content(section: _Section) -> bytes:
        return elf[section.offset : section.offset + section.size]

    def append(data: bytes, alignment: int) -> int:
        memory.extend(bytes(-len(memory) % max(alignment, 1)) + data)
        return len(memory) - len(data)

    loaded = {n: section for n, section in enumerate(sections) if section.flags & _IS_LOADED}
    starts = {n: append(content(section), section.alignment) for n, section in loaded.items()}

    (symbols,) = (section for section in sections if section.kind == _SYMBOL_TABLE)
    names = content(sections[symbols.link])
    places, by_name, imports = [], {}, []
    for start, home, offset in struct.iter_unpack("<I2xHQ8x", content(symbols)):
        name = names[start : names.index(0, start)].decode()
        if name and not home:
            places.append(append(architecture.stub, 8))
            imports.append((append(bytes(8), 8), name))
        else:
            places.append(starts.get(home, 0) + offset)
        by_name[name] = places[-1]

    for section in (x for x in sections if x.kind == _RELOCATIONS and x.info in starts):
        for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", content(section)):
            if kind not in architecture.fixes:
                raise NotImplementedError(f"the linker lacks the relocation {kind}")
            place = starts[section.info] + offset
            (word,) = struct.unpack_from("<I", memory, place)
            bits = architecture.fixes[kind](places[symbol] + addend, place)
            struct.pack_into("<I", memory, place, word | bits)
    alignment = max(architecture.alignment, *(section.alignment for section in loaded.values()))
    return MachineCode(bytes(memory), by_name[ENTRY], alignment, tuple(imports))
