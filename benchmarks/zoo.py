"""Public models, as their libraries or else their papers build them, with random weights."""

import argparse
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks import paper_models, peers
from benchmarks.results import Result

Build = Callable[[Any], nn.Module]  # takes the library


def _torchvision(name: str) -> Build:
    return lambda lib: lib.models.get_model(name, weights=None, weights_backbone=None)


def _deeplab_plus(encoder: str) -> Build:
    return lambda lib: lib.DeepLabV3Plus(encoder, encoder_weights=None, classes=21)


def _timm(name: str, output_stride: int) -> Build:
    return lambda lib: lib.create_model(name, output_stride=output_stride)


def _mobilenet_v2(lib: Any) -> nn.Module:
    return lib.MobileNetV2ForSemanticSegmentation(lib.MobileNetV2Config(output_stride=16))


def _highresnet(lib: Any) -> nn.Module:
    return lib.networks.nets.HighResNet(spatial_dims=3, in_channels=1, out_channels=4)


def _unet(lib: Any) -> nn.Module:
    return lib.networks.nets.BasicUNet(3, 1, 4, features=(16, 32, 64, 128, 256, 16))


def _hifigan(lib: Any) -> nn.Module:
    return lib.SpeechT5HifiGan(lib.SpeechT5HifiGanConfig(initializer_range=0.03))


def _dac_encoder(lib: Any) -> nn.Module:
    return lib.DacModel(lib.DacConfig(decoder_hidden_size=32)).encoder


def _tcn(lib: Any) -> nn.Module:
    return lib.TCN(32, [64] * 8, kernel_size=3, dropout=0.0, use_skip_connections=True)


@dataclasses.dataclass(frozen=True)
class Model:
    package: str
    build: Build
    shape: tuple[int, ...]
    small_shape: tuple[int, ...]

    @property
    def source(self) -> str:
        return "paper" if self.package == "torch" else "library"


def _from_paper(build: Callable[[], nn.Module], *shapes: tuple[int, ...]) -> Model:
    return Model("torch", lambda _: build(), *shapes)


def _images(batch: int, side: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return (batch, 3, side, side), (2, 3, 64, 64)


_SMP = "segmentation_models_pytorch"
MODELS = {
    "deeplabv3_resnet50": Model(
        "torchvision", _torchvision("deeplabv3_resnet50"), *_images(2, 224)
    ),
    "deeplabv3_mobilenet": Model(
        "torchvision", _torchvision("deeplabv3_mobilenet_v3_large"), *_images(2, 512)
    ),
    "lraspp_mobilenet": Model(
        "torchvision", _torchvision("lraspp_mobilenet_v3_large"), *_images(2, 512)
    ),
    "deeplabv3plus": Model(_SMP, _deeplab_plus("resnet34"), *_images(2, 320)),
    "deeplabv3plus_efficientnet": Model(_SMP, _deeplab_plus("efficientnet-b0"), *_images(2, 320)),
    "resnet18_os8": Model("timm", _timm("resnet18", 8), *_images(2, 224)),
    "convnext_os8": Model("timm", _timm("convnext_atto", 8), *_images(2, 224)),
    "mobilenetv2_os16": Model("transformers", _mobilenet_v2, *_images(2, 385)),
    "highresnet": Model("monai", _highresnet, (1, 1, 40, 40, 40), (2, 1, 10, 10, 10)),
    "unet3d": Model("monai", _unet, (1, 1, 64, 64, 64), (1, 1, 32, 32, 32)),
    "hifigan": Model("transformers", _hifigan, (1, 32, 80), (1, 4, 80)),
    "dac_encoder": Model("transformers", _dac_encoder, (1, 1, 16384), (1, 1, 1024)),
    "tcn": Model("pytorch_tcn", _tcn, (4, 32, 4096), (2, 32, 300)),
    "meshnet": _from_paper(paper_models.meshnet, (1, 1, 96, 96, 96), (1, 1, 20, 20, 20)),
    "conv_tasnet": _from_paper(paper_models.ConvTasNet, (1, 1, 32000), (2, 1, 400)),
    "u2net": _from_paper(paper_models.U2Net, (1, 3, 320, 320), (2, 3, 64, 64)),
    "spliceai": _from_paper(paper_models.SpliceAI, (1, 4, 15000), (1, 4, 10100)),
}
U_NETS = ("unet3d", "u2net")


def available(result: Result, args: argparse.Namespace) -> Iterator[str]:
    """The chosen models whose library is installed. The result notes the others."""
    for name in args.models:
        if peers.installed(MODELS[name].package):
            yield name
        else:
            result.notes.append(f"{name} was left out: it needs {MODELS[name].package}.")


def load(name: str, small: bool) -> tuple[nn.Module, Tensor]:
    """The stock model and an input, the same on every call."""
    model = MODELS[name]
    library = __import__(model.package)
    torch.manual_seed(0)
    return model.build(library), torch.randn(model.small_shape if small else model.shape)


def with_fitting_statistics(model: nn.Module, input: Tensor) -> nn.Module:
    """Eval mode, with batch norms that keep an untrained network's values in range."""
    norms = [m for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
    momenta = [norm.momentum for norm in norms]
    for norm in norms:
        norm.momentum = 1.0
    if norms:
        with torch.no_grad():
            model.train()(input)
    for norm, momentum in zip(norms, momenta, strict=True):
        norm.momentum = momentum
    return model.eval()


def prediction(output: Any) -> Tensor:
    return next(iter(output.values())) if isinstance(output, Mapping) else output
