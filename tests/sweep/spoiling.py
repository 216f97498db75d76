"""Changes one thing in a valid case, so that it most likely becomes invalid."""

import numpy as np


def _wrong_length(x, random):
    axis = random.randrange(x.ndim)
    length = x.shape[axis] + (random.choice([-1, 1]) if x.shape[axis] else 1)
    if x.shape[axis]:
        return np.take(x, np.arange(length) % x.shape[axis], axis)
    return np.ones((*x.shape[:axis], length, *x.shape[axis + 1 :]), x.dtype)


def _wrong_index(x, random):
    x = x.copy()
    x.flat[random.randrange(x.size)] = random.choice([-40, -1, 0, 40])
    return x


def _input_changes(x):
    yield lambda x, _: x[np.newaxis]
    if x.ndim:
        yield from [_wrong_length] * 2
    if x.ndim and len(x):
        yield lambda x, _: x[0]
    if x.size and x.dtype in (np.int32, np.int64):
        yield from [_wrong_index] * 2


def _attribute_changes(name, value):
    if "axis" in name:
        yield from (-6, -1, value + 1, 5)
    elif isinstance(value, list) and value:
        yield from (value[:-1], [*value, value[-1]])
        if name in ("axes", "perm"):
            yield from ([*value[:-1], 6], [*value[:-1], -7])


def spoil(case, random):
    attributes = {name: list(_attribute_changes(name, x)) for name, x in case.attributes.items()}
    names = [*case.inputs, *(name for name, changes in attributes.items() if changes)]
    if not names:
        return
    case.spoiled = name = random.choice(names)
    if name in case.inputs:
        change = random.choice(list(_input_changes(case.inputs[name])))
        case.inputs[name] = np.array(change(case.inputs[name], random), order="C")
    else:
        case.attributes[name] = random.choice(attributes[name])
