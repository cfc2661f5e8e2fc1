"""Small models on which attacks are checked."""

from typing import Any

import torch
from torch import nn


def convnet(channels: int = 3, classes: int = 5, seed: int = 0, scale: float = 1.0) -> nn.Sequential:
    """Random, but sensitive enough to small changes that every attack can make progress."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        network: Any = nn.Sequential(
            nn.Conv2d(channels, 8, 3, padding=1),
            nn.BatchNorm2d(8),
            nn.ReLU(),
            nn.Dropout(0.5),
            nn.Upsample(size=(6, 6), mode="bilinear"),
            nn.Flatten(),
            nn.Linear(8 * 36, classes),
        )
        network[1].running_mean.normal_(std=0.1)
        network[1].running_var.uniform_(0.5, 1.5)
        with torch.no_grad():
            # Centred on noise, so that no class wins by its bias alone.
            network[-1].bias -= network.eval()(torch.rand(64, channels, 12, 12)).mean(dim=0)
            network[-1].weight *= 10 * scale
            network[-1].bias *= 10 * scale
    return network.train()


class InDouble(nn.Module):
    """Computes in float64, so that on any device its float32 answers do not depend on the batch."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network.double()

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.network(images.double()).float()


class Constant(nn.Module):
    def __init__(self, classes: int = 5) -> None:
        super().__init__()
        self.logits = nn.Parameter(-torch.arange(float(classes)))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.logits.expand(len(images), -1)


class Spy(nn.Module):
    """Keeps every batch that it is shown."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.seen: list[torch.Tensor] = []

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        self.seen.append(images.detach().cpu().clone())
        return self.network(images)


class Fragile(nn.Module):
    """Gives NaN for an image whose first row is nearly white, but not exactly."""

    def __init__(self) -> None:
        super().__init__()
        self.network = convnet()

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        first_row = images[:, :, 0].flatten(1)
        breaks = (first_row > 0.9).all(dim=1) & (first_row < 1).any(dim=1)
        return self.network(images) + torch.where(breaks, torch.nan, 0.0)[:, None]
