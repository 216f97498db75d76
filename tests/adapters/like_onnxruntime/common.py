"""The values of the tests' model, `y = x @ w + b`, and two views of a session."""

import mortise
from tests.harness import SIMD, seeded

X, W, B = seeded(2, 3), seeded(3, 3), seeded(3)
Y = X @ W + B


def described(arguments):
    return [(argument.name, argument.type, argument.shape) for argument in arguments]


def is_kept_if_ours(session):
    """False if a session of Mortise's has left the whole model to onnxruntime."""
    return not isinstance(session, mortise.InferenceSession) or SIMD in session.get_providers()
