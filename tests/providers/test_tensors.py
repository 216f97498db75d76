import array
import gc
import weakref

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from mortise import InvalidArgument, MemoryGroup, NotShareable, Tensor
from tests.harness import seeded
from tests.harness.places import DISCRETE, SHARED, everywhere


def address(values):
    return values.ctypes.data


def test_each_import_shares_the_callers_memory():
    x = seeded(2, 3)
    for tensor in (
        Tensor.from_numpy(x),
        Tensor.from_buffer(memoryview(x).cast("B"), np.float32, [2, 3]),
        Tensor.from_address(address(x), np.float32, [2, 3], owner=x),
        Tensor.from_dlpack(x),
    ):
        assert (tensor.data_ptr(), tensor.shape, tensor.device) == (address(x), (2, 3), "cpu")


def test_each_export_shares_the_tensors_memory_unless_a_copy_is_asked_for():
    tensor = Tensor.from_numpy(seeded(5), copy=True)
    for exported in (tensor.numpy(), np.asarray(tensor), np.from_dlpack(tensor)):
        assert address(exported) == tensor.data_ptr()
    for copied in (tensor.numpy(copy=True), np.array(tensor), np.from_dlpack(tensor, copy=True)):
        assert address(copied) != tensor.data_ptr()
        assert_array_equal(copied, seeded(5))


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        (seeded(4, 4)[:, ::2], "strides"),
        (np.frombuffer(bytes(17), np.float32, 4, 1), "alignment"),
        (seeded(4).astype(">f4"), "byte order"),
    ],
)
def test_what_cannot_be_shared_is_refused_with_the_reason(values, reason):
    with pytest.raises(NotShareable, match=f"{reason}.*copy=True"):
        Tensor.from_numpy(values)
    assert_array_equal(Tensor.from_numpy(values, copy=True).numpy(), values)


@pytest.mark.catalog  # PyTorch comes with the tools that export the catalog's models.
def test_pytorch_shares_memory_both_ways():
    import torch

    theirs = torch.arange(6.0).reshape(2, 3)
    ours = Tensor.from_dlpack(theirs)
    assert ours.data_ptr() == theirs.data_ptr() == torch.from_dlpack(ours).data_ptr()
    with pytest.raises(NotShareable, match="strides"):
        Tensor.from_dlpack(theirs.T)
    assert_array_equal(Tensor.from_dlpack(theirs.T, copy=True).numpy(), theirs.T.numpy())
    on_device = SHARED.tensor(seeded(4))
    torch.from_dlpack(on_device).zero_()
    assert not on_device.numpy(copy=True).any()


def test_bad_descriptions_are_refused():
    for attempt, message in [
        (lambda: Tensor(object, [1]), "numbers"),
        (lambda: Tensor(np.float32, [-1]), "negative"),
        (lambda: Tensor(np.float32, [1], "cuda"), "'cuda'"),
        (lambda: Tensor(np.float32).allocate(), "from a run"),
        (lambda: Tensor.from_buffer(bytes(4), np.float32, [2]), "needs 8 bytes"),
        (lambda: Tensor.from_address(0, np.float32, [2]), "no address"),
        (lambda: Tensor.from_numpy([1.0]), "NumPy array"),
        (lambda: Tensor.from_buffer(bytes(4), np.float32, [1]).write(seeded(1)), "read-only"),
    ]:
        with pytest.raises(InvalidArgument, match=message):
            attempt()


def test_a_tensor_keeps_what_it_borrows_alive():
    memory = array.array("f", [1, 2, 3])
    watch, tensor = weakref.ref(memory), Tensor.from_buffer(memory, np.float32, [3])
    del memory
    gc.collect()
    assert tensor.numpy().tolist() == [1, 2, 3]
    tensor.free()
    assert watch() is None


@everywhere
@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.bool_, ml_dtypes.bfloat16])
@pytest.mark.parametrize("shape", [(), (0, 3), (3, 5)])
def test_values_survive_the_trip(place, dtype, shape):
    values = seeded(*shape, dtype=dtype)
    back = place.tensor(values).numpy(copy=True)
    assert (back.dtype, back.shape, back.tobytes()) == (values.dtype, shape, values.tobytes())


@everywhere
def test_writes_through_a_mapping_reach_the_tensor(place):
    tensor = place.tensor(np.zeros(4, np.int32))
    with tensor.map() as values:
        assert tensor.is_mapped
        values[1] = 7
    pending = tensor.map(blocking=False)
    pending.wait()[2] = 8
    tensor.unmap()
    assert tensor.numpy(copy=True).tolist() == [0, 7, 8, 0]
    with pytest.raises(ValueError, match="read-only"):
        values[0] = 1
    with pytest.raises(InvalidArgument, match="unmapped"):
        pending.wait()
    with pytest.raises(InvalidArgument, match="not mapped"):
        tensor.unmap()


@everywhere
def test_use_after_free_raises(place):
    tensor = place.tensor(seeded(4))
    part = tensor.sub_tensor([2], [1])
    with tensor.map() as kept, pytest.raises(InvalidArgument, match="mapped"):
        tensor.free()
    tensor.free()
    for use in (tensor.map, part.map, lambda: tensor.numpy(copy=True), lambda: part.to("cpu")):
        with pytest.raises(InvalidArgument, match="has been freed"):
            use()
    assert_array_equal(kept, seeded(4))
    assert tensor.allocate().is_allocated


@everywhere
def test_a_sub_tensor_is_a_box_of_its_parent(place):
    expected = seeded(4, 6)
    parent = place.tensor(expected)
    box = parent.sub_tensor([3, 4], [1, 1])
    inner = box.sub_tensor([2, 2], [1, 2])
    assert (inner.parent, box.parent, inner.coordinates) == (box, parent, (1, 2))
    assert_array_equal(box.numpy(copy=True), expected[1:, 1:5])
    inner.write(np.zeros((2, 2), np.float32))
    parent.sub_tensor([1, 6], [1, 0]).write(np.ones((1, 6), np.float32))
    expected[2:, 3:5], expected[1] = 0, 1
    assert_array_equal(parent.numpy(copy=True), expected)
    with pytest.raises(InvalidArgument, match="leaves"):
        box.sub_tensor([3, 4], [1, 0])
    with pytest.raises(InvalidArgument, match="its parent's"):
        box.free()


def test_sub_tensors_extend_a_parent_until_it_is_allocated():
    parent = Tensor(np.float32)
    left = parent.sub_tensor([2, 3], [0, 0], extend_parent=True)
    right = parent.sub_tensor([2, 4], [0, 3], extend_parent=True)
    assert parent.allocate().shape == (2, 7)
    assert right.data_ptr() - left.data_ptr() == 3 * 4
    with pytest.raises(InvalidArgument, match="without memory"):
        parent.sub_tensor([3, 1], [0, 0], extend_parent=True)


def test_only_an_unused_tensor_is_released():
    tensor = Tensor(np.float32, [4]).allocate()
    for use in (tensor.numpy, lambda: tensor.sub_tensor([1], [0]), lambda: np.from_dlpack(tensor)):
        user = use()
        assert not tensor.release_if_unused()
        del user
    assert tensor.release_if_unused()
    assert not tensor.is_allocated


@everywhere
def test_a_group_reuses_the_memory_of_finished_members(place):
    group = MemoryGroup(place.device)
    first, second, third = (Tensor(np.uint8, [1024], place.device) for _ in range(3))
    group.manage(first)
    group.manage(second)
    group.finish(first)
    group.manage(third)
    assert group.nbytes == 2048
    with group:
        for number, tensor in enumerate((first, second, third)):
            tensor.write(np.full(1024, number, np.uint8))
        assert [x.numpy(copy=True)[0] for x in (first, second, third)] == [2, 1, 2]
    with pytest.raises(InvalidArgument, match="not been acquired"):
        second.map()


def test_a_device_that_shares_memory_uses_the_same_address():
    on_host = Tensor.from_numpy(seeded(64), copy=True)
    assert on_host.to(SHARED.device).to("cpu").data_ptr() == on_host.data_ptr()
    with pytest.raises(NotShareable, match="alignment"):
        Tensor.from_numpy(on_host.numpy()[1:], SHARED.device)


def test_a_discrete_device_never_copies_in_silence():
    tensor = DISCRETE.tensor(seeded(4))
    for export in (tensor.numpy, lambda: np.asarray(tensor), lambda: tensor.to("cpu")):
        with pytest.raises(NotShareable, match="copy=True"):
            export()
    with pytest.raises(BufferError, match="cannot see"):
        tensor.__dlpack__()
    assert_array_equal(tensor.to("cpu", copy=True).numpy(), seeded(4))
