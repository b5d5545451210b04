"""Public models with dilated convolutions. Each needs its own library."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def _deeplab(backbone: str) -> nn.Module:
    from torchvision.models import segmentation

    return getattr(segmentation, f"deeplabv3_{backbone}")(weights=None, weights_backbone=None)


def _deeplab_plus() -> nn.Module:
    from segmentation_models_pytorch import DeepLabV3Plus

    return DeepLabV3Plus(encoder_weights=None, classes=21)


def _highresnet() -> nn.Module:
    from monai.networks.nets import HighResNet

    return HighResNet(spatial_dims=3, in_channels=1, out_channels=4)


def _resnet18() -> nn.Module:
    import timm

    return timm.create_model("resnet18.a1_in1k", pretrained=True, output_stride=8)


@dataclasses.dataclass(frozen=True)
class Model:
    package: str
    build: Callable[[], nn.Module]
    shape: tuple[int, ...]
    small_shape: tuple[int, ...]


MODELS = {
    "deeplabv3_resnet50": Model(
        "torchvision", lambda: _deeplab("resnet50"), (2, 3, 256, 256), (2, 3, 48, 48)
    ),
    "deeplabv3_mobilenet": Model(
        "torchvision", lambda: _deeplab("mobilenet_v3_large"), (2, 3, 512, 512), (2, 3, 64, 64)
    ),
    "deeplabv3plus": Model(
        "segmentation_models_pytorch", _deeplab_plus, (2, 3, 320, 320), (2, 3, 64, 64)
    ),
    "highresnet": Model("monai", _highresnet, (1, 1, 40, 40, 40), (2, 1, 10, 10, 10)),
    "resnet18_os8": Model("timm", _resnet18, (4, 3, 224, 224), (2, 3, 48, 48)),
}


def load(name: str, small: bool) -> tuple[nn.Module, Tensor]:
    """The stock model and an input, the same on every call."""
    torch.manual_seed(0)
    model = MODELS[name]
    return model.build(), torch.randn(model.small_shape if small else model.shape)


def prediction(output: Any) -> Tensor:
    return output["out"] if isinstance(output, dict) else output
