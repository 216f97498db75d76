"""Matrix products and convolutions of quantised values. Integer sums are exact in 32 bits."""

from mortise.compiler.dtypes import F32
from mortise.compiler.errors import InvalidArgument
from mortise.compiler.ir.anchors import matmul
from mortise.compiler.ir.movement import reshape
from mortise.compiler.ir.quantisation import BYTES, parameter
from mortise.compiler.ir.quantised_anchors import integer_convolve, integer_matmul
from mortise.compiler.ir.tensor import Tensor
from mortise.compiler.sizes import guards
from mortise.compiler.sizes.indexing import Shape
from mortise.ops.arguments import scalar_of
from mortise.ops.checks import broadcast_one_way, require_shape
from mortise.ops.quantisation import Granularity, centred, round_to_type, zero_for
from mortise.ops.table import op
from mortise.ops.windows import AUTO_PAD, WindowAttributes, slide_filters


def _per_line(values: Tensor, matrix: Tensor, depth_axis: int, what: str) -> Tensor:
    """One value for the whole matrix, or for each line along `depth_axis`, which is -1 or -2."""
    if guards.is_equal(values.size, 1):
        return reshape(values, ())
    if matrix.rank < 2:
        raise InvalidArgument(f"{what} of a vector has to be one number")
    if values.rank == 1 and depth_axis == -1:
        values = reshape(values, (*values.shape, 1))
    lines = list(matrix.shape)
    lines[depth_axis] = 1
    return broadcast_one_way(values, tuple(lines), what)


@op("MatMulInteger")
def matmul_integer(
    a: Tensor, b: Tensor, a_zero_point: Tensor | None = None, b_zero_point: Tensor | None = None
) -> Tensor:
    """Every quantised matrix product passes through here."""
    a_zero = _per_line(zero_for(a, a_zero_point), a, -1, "the zero point of A")
    b_zero = _per_line(zero_for(b, b_zero_point), b, -2, "the zero point of B")
    plain = matmul(centred(a, a_zero), centred(b, b_zero))
    if a.dtype not in BYTES or b.dtype not in BYTES:
        return plain
    left = a if a.rank > 1 else reshape(a, (1, *a.shape))
    right = b if b.rank > 1 else reshape(b, (*b.shape, 1))
    return reshape(integer_matmul(left, a_zero, right, b_zero), plain.shape)


def product_scale(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor) -> Tensor:
    """What one unit of `matmul_integer` stands for, shaped to broadcast against it."""
    rows = _per_line(a_scale, a, -1, "the scale of A").cast(F32)
    columns = _per_line(b_scale, b, -2, "the scale of B").cast(F32)
    return without_vector_axes(rows * columns, a, b)


def without_vector_axes(scale: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """A product lacks the rows if `a` is a vector, and the columns if `b` is."""
    shape: Shape = scale.shape
    if a.rank == 1:
        shape = (*shape[:-2], *shape[-1:])
    return reshape(scale, shape[:-1] if b.rank == 1 else shape)


@op("QLinearMatMul")
def quantised_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero_point: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
) -> Tensor:
    sums = matmul_integer(a, b, a_zero_point, b_zero_point)
    return requantised(sums, product_scale(a, a_scale, b, b_scale), y_scale, y_zero_point)


def requantised(sums: Tensor, unit: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    factor = parameter(unit / scalar_of(scale).cast(F32))
    return round_to_type(sums.cast(F32) * factor, scalar_of(zero_point))


@op("ConvInteger", choices=AUTO_PAD)
def conv_integer(
    x: Tensor,
    w: Tensor,
    x_zero_point: Tensor | None = None,
    w_zero_point: Tensor | None = None,
    *,
    window: WindowAttributes,
    group: int = 1,
) -> Tensor:
    """Every quantised convolution passes through here. Padding stands for the zero point."""
    x, windows, lengths = slide_filters(x, w, window)
    x_zero = scalar_of(zero_for(x, x_zero_point))
    w_zero = Granularity(axis=0).expand(zero_for(w, w_zero_point), w, "the filters' zero point")
    return integer_convolve(x, x_zero, w, w_zero, windows, lengths, group)


@op("QLinearConv", choices=AUTO_PAD)
def quantised_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero_point: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
    bias: Tensor | None = None,
    *,
    window: WindowAttributes,
    group: int = 1,
) -> Tensor:
    sums = conv_integer(x, w, x_zero_point, w_zero_point, window=window, group=group)
    per_filter = Granularity(axis=1).expand
    if bias is not None:
        require_shape(bias, w.shape[:1], "the bias")
        sums = sums + per_filter(bias, sums, "the bias")
    unit = scalar_of(x_scale) * per_filter(w_scale, sums, "the filters' scale")
    return requantised(sums, unit, y_scale, y_zero_point)
