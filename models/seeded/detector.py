"""A detector in the manner of YOLO, with its decoding and non-maximum suppression in the graph."""

from pathlib import Path
from typing import Any

import onnx
import torch
from onnx import compose, parser
from torch import nn
from torch.nn import functional

from models.inputs import scenes
from models.recipes import export
from models.seeded.classifiers import settle_batch_norms

_CLASSES = 80
_STRIDES = (8, 16, 32)
_THRESHOLD = 0.25
_SHARE_ABOVE_THRESHOLD = 0.03
"""Of the positions. A trained detector finds about a hundred candidates in a busy picture."""

_SELECTION = f"""
    selection (float[1, positions, {4 + _CLASSES}] predictions)
        => (float[found, 4] boxes, float[found] scores, int64[found] labels)
    <
        int64[1] at_0 = {{0}}, int64[1] at_1 = {{1}}, int64 box_column = {{2}},
        int64[2] parts = {{4, {_CLASSES}}}, int64[1] candidates = {{300}}, int64[1] most = {{100}},
        float[1] overlap = {{0.45}}, float[1] threshold = {{{_THRESHOLD}}}
    > {{
        rows = Squeeze(predictions, at_0)
        all_boxes, class_scores = Split<axis = 1>(rows, parts)
        all_scores = ReduceMax<keepdims = 0>(class_scores, at_1)
        all_labels = ArgMax<axis = 1, keepdims = 0>(class_scores)
        top_scores, top = TopK(all_scores, candidates)
        top_boxes = Gather(all_boxes, top)
        top_labels = Gather(all_labels, top)

        nms_boxes = Unsqueeze(top_boxes, at_0)
        score_row = Unsqueeze(top_scores, at_0)
        nms_scores = Unsqueeze(score_row, at_0)
        selected = NonMaxSuppression(nms_boxes, nms_scores, most, overlap, threshold)

        kept = Gather<axis = 1>(selected, box_column)
        boxes = Gather(top_boxes, kept)
        scores = Gather(top_scores, kept)
        labels = Gather(top_labels, kept)
    }}"""
"""A box suppresses those of any class, since seeded neighbours seldom agree on theirs."""


def _unit(inputs: int, outputs: int, window: int = 1, stride: int = 1) -> Any:
    convolution = nn.Conv2d(inputs, outputs, window, stride, window // 2, bias=False)
    norm = nn.BatchNorm2d(outputs)
    # Around zero, SiLU and the norms would amplify rounding errors from layer to layer.
    nn.init.ones_(norm.bias)
    return nn.Sequential(convolution, norm, nn.SiLU())


class _CrossStage(nn.Module):  # type: ignore[misc]
    """Half of the channels pass through residual blocks, whose results are all concatenated."""

    def __init__(self, inputs: int, outputs: int, depth: int = 1) -> None:
        super().__init__()
        half = outputs // 2
        self.enter, self.leave = _unit(inputs, outputs), _unit((2 + depth) * half, outputs)
        self.blocks = nn.ModuleList(
            nn.Sequential(_unit(half, half, 3), _unit(half, half, 3)) for _ in range(depth)
        )

    def forward(self, x: Any) -> Any:
        parts = list(self.enter(x).chunk(2, 1))
        for block in self.blocks:
            parts.append(parts[-1] + block(parts[-1]))
        return self.leave(torch.cat(parts, 1))


class _Detector(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        stages = [
            nn.Sequential(_unit(width // 2, width, 3, 2), _CrossStage(width, width, depth))
            for width, depth in ((32, 1), (64, 2), (128, 2), (256, 1))
        ]
        self.stem, self.stages = _unit(3, 16, 3, 2), nn.ModuleList(stages)
        self.merges = nn.ModuleList(_CrossStage(3 * width, width) for width in (128, 64))
        self.heads = nn.ModuleList(
            nn.Sequential(_unit(width, 96, 3), _unit(96, 96, 3), nn.Conv2d(96, 4 + _CLASSES, 1))
            for width in (64, 128, 256)
        )

    def forward(self, pixel_values: Any) -> Any:
        """For each position of each scale, a box's corners and the classes' scores."""
        maps = [self.stem(pixel_values)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        pyramid = [maps.pop()]
        for merge in self.merges:
            enlarged = functional.interpolate(pyramid[0], scale_factor=2)
            pyramid.insert(0, merge(torch.cat([enlarged, maps.pop()], 1)))
        scales = zip(self.heads, pyramid, _STRIDES, strict=True)
        return torch.cat([_decode(head(x), stride) for head, x, stride in scales], 1)


def _decode(raw: Any, stride: int) -> Any:
    rows, columns = torch.meshgrid(*map(torch.arange, raw.shape[2:]), indexing="ij")
    cells = torch.stack([columns, rows], -1).flatten(0, 1)
    offsets, sizes, scores = raw.flatten(2).transpose(1, 2).sigmoid().split([2, 2, _CLASSES], -1)
    centres, reaches = (cells + 2 * offsets - 0.5) * stride, (2 * sizes) ** 2 * (8 * stride)
    return torch.cat([centres - reaches, centres + reaches, scores], -1)


def yolo(target: Path) -> None:
    torch.manual_seed(0)
    model, images = _Detector(), torch.from_numpy(scenes(4)["pixel_values"])
    settle_batch_norms(model, images)
    with torch.no_grad():
        for head in model.heads:
            last = head[-1]
            # Neighbours predict boxes of much the same size, and no class is favoured everywhere.
            last.weight -= last.weight.mean(1, keepdim=True)
            last.weight[:4] *= 0.5
            last.weight[4:] *= 4
        best = model(images[:1])[..., 4:].amax(-1).logit()
        excess = best.quantile(1 - _SHARE_ABOVE_THRESHOLD) - torch.tensor(_THRESHOLD).logit()
        for head in model.heads:
            head[-1].bias[4:] -= excess
    export(model, {"pixel_values": images[:1]}, {}, target, output="predictions")

    network = onnx.load(target)
    selection = compose.add_prefix_graph(
        parser.parse_graph(_SELECTION), "selection/", rename_inputs=False, rename_outputs=False
    )
    whole = compose.merge_graphs(network.graph, selection, [("predictions", "predictions")])
    network.graph.CopyFrom(whole)
    onnx.save(network, target)
