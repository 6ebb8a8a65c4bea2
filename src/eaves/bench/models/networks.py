"""The networks that the benchmark defines itself. All are ordinary PyTorch, and know nothing of Eaves."""

from itertools import pairwise

from torch import Tensor, nn
from torch.nn.functional import silu


class ResidualBlock(nn.Module):
    """The block of diffusion models and their autoencoders."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm1 = nn.GroupNorm(32, channels)
        self.conv1 = nn.Conv2d(channels, channels, 3, padding=1)
        self.norm2 = nn.GroupNorm(32, channels)
        self.conv2 = nn.Conv2d(channels, channels, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.conv2(silu(self.norm2(self.conv1(silu(self.norm1(x))))))


def decoder() -> nn.Module:
    """From images of 8 channels to 256 features."""
    return nn.Sequential(
        nn.Conv2d(8, 128, 3, padding=1),
        ResidualBlock(128),
        ResidualBlock(128),
        nn.Conv2d(128, 256, 3, stride=2, padding=1),
        ResidualBlock(256),
        ResidualBlock(256),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
    )


def encoder_3d() -> nn.Module:
    """From volumes of 8 channels to 256 features, as in the encoder of a medical U-Net."""
    stages = [
        nn.Sequential(
            nn.Conv3d(before, after, 3, stride=2 if after == 2 * before else 1, padding=1),
            nn.InstanceNorm3d(after, affine=True),
            nn.LeakyReLU(inplace=True),
        )
        for before, after in pairwise((8, 32, 32, 64, 64, 128, 128, 256, 256))
    ]
    return nn.Sequential(*stages, nn.AdaptiveAvgPool3d(1), nn.Flatten())


class Predictions(nn.Module):
    """A detector of torchvision, without the steps that match or suppress its boxes."""

    def __init__(self, backbone: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.backbone, self.head = backbone, head

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        return self.head(list(self.backbone(images).values()))
