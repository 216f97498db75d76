"""Image classifiers, as transformers defines them."""

from pathlib import Path
from typing import Any

import torch
import transformers

from models.recipes import export_image_model


def mobilenet_v2(target: Path) -> None:
    torch.manual_seed(0)
    config = transformers.MobileNetV2Config(num_labels=1000)
    model = transformers.MobileNetV2ForImageClassification(config)
    settle_batch_norms(model, torch.randn(8, 3, 224, 224))
    export_image_model(model, target)


def efficientnet_b0(target: Path) -> None:
    torch.manual_seed(0)
    config = transformers.EfficientNetConfig(
        width_coefficient=1.0,
        depth_coefficient=1.0,
        image_size=224,
        hidden_dim=1280,
        dropout_rate=0.0,
        drop_connect_rate=0.0,
        num_labels=1000,
    )
    model: Any = transformers.EfficientNetForImageClassification(config)
    # The class draws even the norms' scales from around zero, so torch's defaults are restored.
    for module in model.modules():
        if isinstance(module, torch.nn.Conv2d | torch.nn.BatchNorm2d):
            module.reset_parameters()
    # The class pools with a window of 1280 that overhangs the image, unlike other EfficientNets.
    model.efficientnet.pooler = torch.nn.AdaptiveAvgPool2d(1)
    settle_batch_norms(model, torch.randn(8, 3, 224, 224))
    export_image_model(model, target)


def settle_batch_norms(model: Any, images: Any) -> None:
    """Untrained batch norms let the activations decay to zero, and any runtime would "agree" on
    that. One training pass with no momentum gives them real statistics."""
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model.train()(images)
    model.eval()
