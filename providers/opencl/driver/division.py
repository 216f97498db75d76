"""Division and square roots of float32, for devices that do not round them correctly.

OpenCL allows an error of 2.5 units in the last place of a quotient, and of 3 in a root. Then
`Floor(n / n)` can be 0, and a size that a model computes can be off by one. One Newton step on
the exact remainder gives the exact result wherever float32 has one.
"""

import re

from mortise.providers.opencl.driver.devices import DeviceInfo

_PLAIN = "float quotient(float a, float b) { return a / b; }\n"

_OWN = """\
float rough_quotient(float a, float b) { return a / b; }
float rough_root(float x) { return sqrt(x); }
"""

_FUSED = "float left_over(float a, float q, float b) { return fma(-q, b, a); }\n"
# Halves of 12 bits multiply exactly.
_SPLIT = """\
float left_over(float a, float q, float b) {
float qh = as_float(as_uint(q) & 0xfffff000), bh = as_float(as_uint(b) & 0xfffff000);
return a - qh * bh - qh * (b - bh) - (q - qh) * bh - (q - qh) * (b - bh);
}
"""

# Tiny operands are scaled up, or the remainder would underflow. A step from a zero, an infinity
# or a NaN is not taken.
_CORRECTED = """\
float quotient(float a, float b) {
float q = rough_quotient(a, b), up = fabs(a) < 0x1p-64f ? 0x1p64f : 1.0f;
float better = q + rough_quotient(left_over(a * up, q, b * up), b * up);
return q != 0 && isfinite(better) ? better : q;
}
float float_root(float x) {
float r = rough_root(x), up = x < 0x1p-64f ? 0x1p32f : 1.0f;
float better = r + rough_quotient(left_over(x * up * up, r * up, r * up), 2 * r * up * up);
return isfinite(better) ? better : r;
}
#define square_root(x) (sizeof(x) == 4 ? float_root(x) : sqrt(x))
"""


def with_exact_division(source: str, info: DeviceInfo) -> str:
    """The kernels, which call `quotient` and `sqrt`, after what they need to be exact."""
    if info.divides_exactly:
        return _PLAIN * ("quotient(" in source) + source
    source, roots = re.subn(r"\bsqrt\(", "square_root(", source)
    if not roots and "quotient(" not in source:
        return source
    return _OWN + (_FUSED if info.has_fma else _SPLIT) + _CORRECTED + source
