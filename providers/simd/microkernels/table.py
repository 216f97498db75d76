"""How a launch refers to the micro-kernels that it calls."""

from abc import ABC, abstractmethod

from mortise.compiler.schedule.layout import Buffer
from mortise.providers.simd.native.function import NativeFunction


class MicroKernelTable(Buffer, ABC):
    """A buffer that the loader fills with the addresses of `functions`.

    Subclasses are frozen and hashable. Equal tables are compiled and linked once for the process.
    """

    @property
    @abstractmethod
    def name(self) -> str:
        """The stem of its files in a dump, such as "fma-6x64". Unequal tables differ in it."""

    @abstractmethod
    def functions(self) -> list[NativeFunction]:
        """Entry n is the micro-kernel for n + 1 rows. Others may follow the tallest."""
