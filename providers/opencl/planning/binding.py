"""What a device adds to the layout: which buffers hold float16, and what a launch reads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mortise.compiler.dtypes import F32, U32, DType
from mortise.compiler.ir.scalar import Read
from mortise.compiler.ir.tensor import Form, Tensor
from mortise.compiler.schedule.layout import ArenaBuffer, Binding, Buffer, Layout, View
from mortise.compiler.schedule.steps import StageIR
from mortise.compiler.sizes.indexing import Shape
from mortise.compiler.sizes.symbolic import Size, ceil_div, has_lookups
from mortise.providers.opencl.driver.devices import DeviceInfo
from mortise.providers.opencl.kernels.gemm import TiledGemm
from mortise.providers.opencl.kernels.group import Dialect, OpenCLKernel


@dataclass(frozen=True)
class OpenCLLaunch:
    kernel: OpenCLKernel
    buffers: list[Buffer]
    fp16_slots: frozenset[int]
    check_messages: list[str]
    dtypes: Mapping[int, DType]
    looks_up: bool
    """Whether data decides where it reads."""
    starts: Mapping[Size, Size]
    image_slots: frozenset[int]

    def dialect(self, device: DeviceInfo, *, general: bool) -> Dialect:
        slots = self.fp16_slots, self.image_slots
        return Dialect(general, *slots, device.feature_names, not device.is_cpu, device.is_pocl)


def main_launch(launches: Sequence[OpenCLLaunch]) -> OpenCLLaunch:
    """The one of an op's launches that does its arithmetic. The others prepare or finish it."""
    return next((x for x in launches if isinstance(x.kernel, TiledGemm)), launches[0])


class DeviceLayout(Layout):
    def __init__(self, ir: StageIR, pitches: Sequence[Shape | None], stores_fp16: bool) -> None:
        super().__init__(ir, pitches)
        self.fp16_buffers: set[Buffer] = set()
        self._stores_fp16 = stores_fp16
        self._wants_fp16 = False

    def store(self, tensor: Tensor, order: Sequence[int] | None, *, half: bool) -> None:
        """Place a tensor. With `half` and at that precision, working memory holds it in 16 bits.

        Only the results of products and what is mapped from them ask for it: other floats may
        be positions or counts, which 11 bits would spoil.
        """
        self._wants_fp16 = half and self._stores_fp16 and tensor.dtype == F32
        self.place(tensor, order)
        self._wants_fp16 = False

    def is_free(self, tensor: Tensor) -> bool:
        """Whether the tensor may lie anywhere."""
        return tensor not in self._views and tensor not in self._pieces

    def can_stack(self, tensors: Sequence[Tensor]) -> bool:
        return all(map(self.is_free, tensors)) and len({(x.shape, x.dtype) for x in tensors}) == 1

    def stack(self, tensors: Sequence[Tensor], whole: Tensor) -> None:
        """Place the tensors one after another along the first axis of `whole`."""
        self.store(whole, None, half=True)
        view = self.place(whole)
        for number, tensor in enumerate(tensors):
            self._views[tensor] = View(view.buffer, view.strides[1:], number * view.strides[0])

    def words_of(self, tensor: Tensor) -> Tensor | None:
        """The whole of a tensor's buffer as uint32, if it is in working memory and so aligned."""
        buffer = self.place(tensor).buffer
        if not isinstance(buffer, ArenaBuffer):
            return None
        words = Tensor((ceil_div(buffer.nbytes, U32.itemsize),), U32, Form())
        self.hold(words, buffer)
        return words

    def is_fp16(self, tensor: Tensor) -> bool:
        return self.place(tensor).buffer in self.fp16_buffers

    def _new_view(self, tensor: Tensor, order: Sequence[int] | None) -> View:
        view = super()._new_view(tensor, order)
        if self._wants_fp16 and isinstance(view.buffer, ArenaBuffer) and tensor not in self._pieces:
            view = View(ArenaBuffer(2 * tensor.size), view.strides)
            self.fp16_buffers.add(view.buffer)
        return view


class DeviceBinding(Binding):
    def __init__(self, layout: DeviceLayout) -> None:
        super().__init__(layout)
        self.dtypes: dict[int, DType] = {}
        self.looks_up = False
        self._device_layout = layout

    def launch(
        self, kernel: OpenCLKernel, image_slots: frozenset[int] = frozenset()
    ) -> OpenCLLaunch:
        buffers, narrow = list(self.buffers), self._device_layout.fp16_buffers
        slots = frozenset(n for n, buffer in enumerate(buffers) if buffer in narrow)
        return OpenCLLaunch(
            kernel,
            buffers,
            slots,
            self.check_messages,
            self.dtypes,
            self.looks_up,
            self.starts.values,
            image_slots,
        )

    def read(self, buffer: Buffer, dtype: DType, offset: Size) -> Read:
        self.dtypes[self.slot(buffer)] = dtype
        self.looks_up |= has_lookups(offset)
        return super().read(buffer, dtype, offset)
