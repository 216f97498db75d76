"""How each operator of the random graphs passes on its operands' errors, and adds its own."""

import numpy as np

from tests.harness.error_bounds import FUNCTION_ERROR, sum_of_products

_SUMS_OF_PRODUCTS = {"MatMul", "Gemm", "Conv", "ConvTranspose", "AveragePool"}
"""The graphs' weights are multiples of 1/256, so no convolution uses Winograd's algorithm."""
_SUMS_ALONG_AXES = {"ReduceSum", "ReduceMean", "CumSum"}
_CURVES = {"Tanh", "Sigmoid", "Erf", "Gelu", "HardSwish", "Softplus"}
_STEEPEST_SLOPE = 1.5
"""Among the curves, HardSwish has it."""
_RULES = {
    "Add": lambda a, b: a + b,
    "Sub": lambda a, b: a - b,
    "Mul": lambda a, b: a * b,
    "Div": lambda a, b: a / b,
    "Exp": lambda x: x.exp(),
    "Sqrt": lambda x: x.sqrt(),
    "Clip": lambda x, low, high: x,
    "Softmax": lambda x, axis: x.softmax(axis),
    "LayerNormalization": lambda x, scale, epsilon: x.normalised(-1, epsilon) * scale,
}


def error_bound(op_type, function, operands, attributes):
    """The bound for each element of `function`'s result, given its operands as `Bounded`."""
    x = operands[0]
    if op_type in _RULES:
        return _RULES[op_type](*operands, **attributes).error
    if op_type in _SUMS_OF_PRODUCTS:
        return sum_of_products(function, *operands).error
    if op_type in _SUMS_ALONG_AXES:
        return sum_of_products(lambda a: function(a, None), x).error
    if op_type in _CURVES:
        # Some subtract nearly equal numbers, so the rounding follows the argument's size too.
        sizes = abs(x.value) + abs(function(x.value))
        return _STEEPEST_SLOPE * x.error + FUNCTION_ERROR * sizes

    # Any other operator moves elements, or picks the greatest or the least of several. Applying
    # it to the errors with both signs finds the largest error that it could have picked.
    def applied(sign):
        return function(*(sign * y.error if y.value.dtype == float else y.value for y in operands))

    up, down = applied(1), applied(-1)
    return list(map(abs, up)) if isinstance(up, list) else np.maximum(abs(up), abs(down))
