"""Cases of convolutions, pools and resampling."""

from collections.abc import Iterator

from models.benchmark.sweep.cases import Case, case, indices, normal, uniform, weights

_IMAGE = 1, 64, 56, 56


def convolutions() -> Iterator[Case]:
    same, strided = "pads=[1,1,1,1]", "pads=[1,1,1,1], strides=[2,2]"
    layers = [
        ((1, 3, 224, 224), (32, 3, 3, 3), strided),
        (_IMAGE, (64, 64, 3, 3), same),
        (_IMAGE, (128, 64, 1, 1), "group=1"),
        (_IMAGE, (64, 1, 3, 3), f"{same}, group=64"),
        (_IMAGE, (64, 8, 3, 3), f"{same}, group=8"),
        (_IMAGE, (1, 64, 3, 3), same),
        ((1, 1, 256, 256), (1, 1, 5, 5), "pads=[2,2,2,2]"),
        ((1, 1, 28, 28), (16, 1, 3, 3), same),
        ((1, 256, 1, 1), (256, 256, 3, 3), same),
        ((1, 960, 1, 1), (240, 960, 1, 1), "group=1"),
        ((1, 128, 200, 1), (128, 128, 3, 3), same),
        ((1, 256, 8, 8), (64, 256, 3, 3), "pads=[12,12,12,12], dilations=[12,12]"),
        ((1, 80, 500), (128, 80, 5), "pads=[2,2]"),
        ((1, 1, 16000), (64, 1, 10), "strides=[5]"),
        ((1, 256, 300), (256, 1, 31), "pads=[15,15], group=256"),
        ((1, 16, 8, 28, 28), (16, 16, 3, 3, 3), "pads=[1,1,1,1,1,1]"),
    ]
    for x, w, attributes in layers:
        yield from case(f"y = Conv<{attributes}>(x, w)", x=normal(*x), w=weights(*w))
    yield from case(f"y = Conv<{same}>(x, w)", x=normal(1, 32, 28, 28), w=normal(32, 32, 3, 3))
    image, filters = normal(1, 64, 28, 28), weights(64, 32, 4, 4)
    yield from case(f"y = ConvTranspose<{strided}>(x, w)", x=image, w=filters)
    yield from case(
        "y = ConvTranspose<strides=[8]>(x, w)", x=normal(1, 64, 99), w=weights(64, 32, 16)
    )
    excitation = """p = GlobalAveragePool(x) a = Conv(p, w) s = Sigmoid(a) b = Mul(a, s)
        c = Conv(b, v) g = Sigmoid(c) y = Mul(x, g)"""
    yield from case(
        excitation, x=normal(1, 240, 28, 28), w=weights(10, 240, 1, 1), v=weights(240, 10, 1, 1)
    )


def pools() -> Iterator[Case]:
    windows = ["kernel_shape=[2,2], strides=[2,2]", "kernel_shape=[5,5], pads=[2,2,2,2]"]
    for name in ("MaxPool", "AveragePool"):
        for window in (*windows, "kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]"):
            yield from case(f"y = {name}<{window}>(x)", x=normal(*_IMAGE))
        yield from case(f"y = {name}<kernel_shape=[4], strides=[4]>(x)", x=normal(1, 128, 2000))
    for shape in (_IMAGE, (1, 2048, 7, 7)):
        yield from case("y = GlobalAveragePool(x)", x=normal(*shape))
    yield from case("y = GlobalMaxPool(x)", x=normal(*_IMAGE))


def resampling() -> Iterator[Case]:
    for mode in ("nearest", "linear", "cubic"):
        resize = f'y = Resize<mode="{mode}">'
        yield from case(f'{resize}(x, "", s)', x=normal(1, 32, 40, 40), s=[1.0, 1, 2, 2])
        yield from case(f'{resize}(x, "", "", s)', x=normal(1, 3, 480, 640), s=[1, 3, 224, 224])
    yield from case(
        "y = GridSample(x, grid)", x=normal(1, 32, 56, 56), grid=uniform(-1, 1, 1, 56, 56, 2)
    )
    for ratio in (0, 2):
        yield from case(
            f"""ends = Add(starts, sizes) boxes = Concat<axis=1>(starts, ends)
            y = RoiAlign<sampling_ratio={ratio}, output_height=7, output_width=7>(x, boxes, i)""",
            16,
            x=normal(1, 64, 100, 100),
            starts=uniform(0, 40, 50, 2),
            sizes=uniform(2, 60, 50, 2),
            i=indices(1, 50),
        )
