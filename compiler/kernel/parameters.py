"""The integers that kernels read at run time, so that their code serves all sizes and addresses."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from mortise.compiler.schedule.layout import Buffer
from mortise.compiler.sizes.symbolic import Size


@dataclass(frozen=True)
class BufferAddress:
    """Where the launch's n-th buffer begins. In OpenCL, that is a byte offset in a `cl_mem`."""

    number: int


@dataclass(frozen=True)
class CheckNumber:
    """The stage-wide number of the launch's n-th run-time check."""

    number: int


Parameter = BufferAddress | CheckNumber | Size


class ValueTable:
    """Gives each distinct parameter of a stage's launches a *place* in one array of values."""

    def __init__(self, reserved: int, buffer_places: Mapping[Buffer, int]) -> None:
        """The first `reserved` places are the provider's, which has put some buffers there."""
        self.values: list[Size] = [0] * reserved
        """By place. A buffer's value is 0 here, since its address is not known yet."""
        self.places: dict[Size | Buffer, int] = dict(buffer_places.items())
        self.check_messages = [""]
        """By the number that a failed check leaves in the error flag, where 0 means none."""

    def place(self, value: Size | Buffer) -> int:
        place = self.places.setdefault(value, len(self.values))
        if place == len(self.values):
            self.values.append(0 if isinstance(value, Buffer) else value)
        return place

    def add_launch(
        self, parameters: Iterable[Parameter], buffers: Sequence[Buffer], messages: Sequence[str]
    ) -> list[int]:
        """The places of a launch's parameters. `messages` are those of its checks."""
        first_check = len(self.check_messages)
        self.check_messages += messages
        return [
            self.place(buffers[p.number])
            if isinstance(p, BufferAddress)
            else self.place(first_check + p.number if isinstance(p, CheckNumber) else p)
            for p in parameters
        ]
