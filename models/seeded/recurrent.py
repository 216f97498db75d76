"""Recurrent models, one as a loop and one as GRU nodes."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper, parser

from models.inputs import FREQUENCIES, GRU_UNITS, VOCABULARY

_KERAS_UNITS = 128
_TAGS = 17


def keras_tagger(target: Path) -> None:
    """An embedding, two GRU layers and a softmax for each word, as tf2onnx converts Keras 3."""
    units = _KERAS_UNITS
    shapes = {"table": (VOCABULARY, units), "dense": (units, _TAGS), "dense_bias": (_TAGS,)}
    for layer in ("first", "second"):
        shapes[f"{layer}_biases"] = (2, 3 * units)
        shapes[f"{layer}_kernel"] = shapes[f"{layer}_recurrent"] = (units, 3 * units)
    text = f"""
        <ir_version: 8, opset_import: ["" : 15]>
        tagger (int32[batch, length] tokens) => (float[batch, length, {_TAGS}] tags) <
            float zero = {{0}}, float one = {{1}}, int32 start = {{0}}, int32 step = {{1}},
            int64[1] at_0 = {{0}}, int64[1] at_1 = {{1}}, int32[1] units = {{{units}}},
            int64[2] both_axes = {{0, 1}},
            int64[2] z_from = {{0, 0}}, int64[2] z_to = {{2147483647, {units}}},
            int64[2] r_from = {{0, {units}}}, int64[2] r_to = {{2147483647, {2 * units}}},
            int64[2] n_from = {{0, {2 * units}}}, int64[2] n_to = {{2147483647, 2147483647}}
        > {{
            words = Gather(table, tokens)
            {_keras_gru("first", "words")}
            {_keras_gru("second", "first")}
            product = MatMul(second, dense)
            logits = Add(product, dense_bias)
            tags = Softmax(logits)
        }}"""
    _save(text, shapes, units**-0.5, target)


def _keras_gru(name: str, source: str) -> str:
    """tf2onnx has no pattern for this layer, so it converts TensorFlow's while loop as it stands.

    The weights and the length are carried through the loop unchanged. The body counts the steps
    a second time, and compares both counters as floats. It reads the input's TensorArray with a
    Gather from the outer graph, and the output's TensorArray becomes a scan output.
    """
    units, gates = _KERAS_UNITS, 3 * _KERAS_UNITS
    return f"""
        $steps = Transpose<perm = [1, 0, 2]>({source})
        $shape = Shape($steps)
        $sizes = Cast<to = 6>($shape)
        $lengths = Slice($sizes, at_0, at_1, at_0)
        $length = Squeeze($lengths, at_0)
        $limit = Cast<to = 1>($length)
        $has_steps = Less(zero, $limit)
        $starts = And($has_steps, $has_steps)
        $trips = Cast<to = 7>($length)
        $source_shape = Shape({source})
        $source_sizes = Cast<to = 6>($source_shape)
        $batch = Slice($source_sizes, at_0, at_1, at_0)
        $state_sizes = Concat<axis = 0>($batch, units)
        $state_shape = Cast<to = 7>($state_sizes)
        $zeros = Expand(zero, $state_shape)
        $0, $1, $2, $3, $4, $5, $rows = Loop(
            $trips, $starts, start, $zeros, $length, $biases, $kernel, $recurrent
        ) <body = $body (
            int64 $counter, bool $goes, int32 $time, float[?, {units}] $h, int32 $end,
            float[2, {gates}] $b, float[{units}, {gates}] $w, float[{units}, {gates}] $u
        ) => (
            bool $goes_on, int32 $next_time, float[?, {units}] $next_h, int32 $end,
            float[2, {gates}] $b, float[{units}, {gates}] $w, float[{units}, {gates}] $u,
            float[?, {units}] $row
        ) {{
            $x_biases, $h_biases = Split<axis = 0>($b)
            $x_bias = Squeeze($x_biases, at_0)
            $h_bias = Squeeze($h_biases, at_0)
            $x = Gather($steps, $time)
            $xw = MatMul($x, $w)
            $x_gates = Add($xw, $x_bias)
            $xz, $xr, $xn = Split<axis = -1>($x_gates)
            $hu = MatMul($h, $u)
            $h_gates = Add($hu, $h_bias)
            $hz = Slice($h_gates, z_from, z_to, both_axes)
            $hr = Slice($h_gates, r_from, r_to, both_axes)
            $hn = Slice($h_gates, n_from, n_to, both_axes)
            $z_sum = Add($xz, $hz)
            $z = Sigmoid($z_sum)
            $r_sum = Add($xr, $hr)
            $r = Sigmoid($r_sum)
            $reset = Mul($r, $hn)
            $n_sum = Add($xn, $reset)
            $n = Tanh($n_sum)
            $kept = Mul($z, $h)
            $rest = Sub(one, $z)
            $fresh = Mul($rest, $n)
            $next_h = Add($kept, $fresh)
            $row = Identity($next_h)
            $next_time = Add($time, step)
            $float_counter = Cast<to = 1>($counter)
            $float_length = Cast<to = 1>($length)
            $has_trips = Less($float_counter, $float_length)
            $float_time = Cast<to = 1>($next_time)
            $float_end = Cast<to = 1>($end)
            $has_time = Less($float_time, $float_end)
            $goes_on = And($has_trips, $has_time)
        }}>
        {name} = Transpose<perm = [1, 0, 2]>($rows)
    """.replace("$", f"{name}_")


def streaming_denoiser(target: Path) -> None:
    """A gain for each frequency of a few frames, as PyTorch exports a GRU of two layers."""
    units, bins = GRU_UNITS, FREQUENCIES
    shapes = {"encoder": (bins, units), "encoder_bias": (units,)}
    shapes |= {"decoder": (units, bins), "decoder_bias": (bins,)}
    for layer in "01":
        shapes[f"w{layer}"] = shapes[f"r{layer}"] = (1, 3 * units, units)
        shapes[f"b{layer}"] = (1, 6 * units)
    gru = f"GRU<hidden_size = {units}, linear_before_reset = 1>"
    text = f"""
        <ir_version: 10, opset_import: ["" : 20]>
        denoiser (float[1, frames, {bins}] spectrum, float[2, 1, {units}] state)
            => (float[1, frames, {bins}] gains, float[2, 1, {units}] next_state)
        <int64[1] at_0 = {{0}}, int64[1] at_1 = {{1}}, int64[1] at_2 = {{2}}> {{
            encoded = MatMul(spectrum, encoder)
            biased = Add(encoded, encoder_bias)
            features = Relu(biased)
            x0 = Transpose<perm = [1, 0, 2]>(features)
            h0 = Slice(state, at_0, at_1, at_0)
            y0, next_h0 = {gru}(x0, w0, r0, b0, "", h0)
            x1 = Squeeze(y0, at_1)
            h1 = Slice(state, at_1, at_2, at_0)
            y1, next_h1 = {gru}(x1, w1, r1, b1, "", h1)
            x2 = Squeeze(y1, at_1)
            hidden = Transpose<perm = [1, 0, 2]>(x2)
            next_state = Concat<axis = 0>(next_h0, next_h1)
            decoded = MatMul(hidden, decoder)
            logits = Add(decoded, decoder_bias)
            gains = Sigmoid(logits)
        }}"""
    _save(text, shapes, units**-0.5, target)


def _save(text: str, shapes: Mapping[str, tuple[int, ...]], scale: float, target: Path) -> None:
    """`scale` is the standard deviation of the weights."""
    model, random = parser.parse_model(text), np.random.default_rng(0)
    for name, shape in shapes.items():
        values = scale * random.standard_normal(shape, np.float32)
        model.graph.initializer.append(numpy_helper.from_array(values, name))
    onnx.save(model, target)
