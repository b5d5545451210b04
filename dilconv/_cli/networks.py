"""The small dilated networks that `bench` trains, in stock PyTorch layers."""

from collections.abc import Callable

from torch import Tensor, nn


class _Residual(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)


def _context_2d() -> nn.Module:
    """A segmentation network's context module: the dilation doubles at each layer."""
    blocks = [
        _Residual(nn.Conv2d(64, 64, 3, padding=d, dilation=d), nn.SiLU()) for d in (1, 2, 4, 8)
    ]
    return nn.Sequential(nn.Conv2d(3, 64, 3, padding=1), *blocks, nn.Conv2d(64, 3, 1))


def _separable_2d() -> nn.Module:
    """Large receptive fields from dilated depthwise layers."""
    blocks = [
        _Residual(
            nn.Conv2d(64, 64, 7, padding=3 * d, dilation=d, groups=64),
            nn.Conv2d(64, 64, 1),
            nn.SiLU(),
        )
        for d in (2, 3, 4)
    ]
    return nn.Sequential(nn.Conv2d(3, 64, 3, padding=1), *blocks, nn.Conv2d(64, 3, 1))


def _volume_3d() -> nn.Module:
    """A few channels at full resolution, as used on brain scans."""
    blocks = [
        _Residual(nn.Conv3d(12, 12, 3, padding=d, dilation=d), nn.SiLU()) for d in (1, 2, 4, 8)
    ]
    return nn.Sequential(nn.Conv3d(1, 12, 3, padding=1), *blocks, nn.Conv3d(12, 1, 1))


# Each network's builder and input shape. Its output has that shape too.
NETWORKS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "context2d": (_context_2d, (2, 3, 96, 96)),
    "separable2d": (_separable_2d, (2, 3, 96, 96)),
    "volume3d": (_volume_3d, (1, 1, 48, 48, 48)),
}
