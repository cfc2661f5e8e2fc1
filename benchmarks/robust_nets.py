"""Two adversarially trained networks of the test data, with their checkpoints' key names."""

from collections import OrderedDict

import torch
from torch import nn


def trades() -> nn.Module:
    """The small MNIST network of Zhang et al. (2019), whose gradients mislead."""
    features: OrderedDict[str, nn.Module] = OrderedDict()
    for number, (inputs, outputs) in enumerate([(1, 32), (32, 32), (32, 64), (64, 64)], start=1):
        features |= {f"conv{number}": nn.Conv2d(inputs, outputs, 3), f"relu{number}": nn.ReLU()}
        features |= {} if number % 2 else {f"pool{number}": nn.MaxPool2d(2)}
    head = OrderedDict(
        fc1=nn.Linear(1024, 200), a=nn.ReLU(), fc2=nn.Linear(200, 200), b=nn.ReLU(), fc3=nn.Linear(200, 10)
    )
    parts = OrderedDict(feature_extractor=nn.Sequential(features), flatten=nn.Flatten(), classifier=nn.Sequential(head))
    return nn.Sequential(parts)


class _Block(nn.Module):
    def __init__(self, inputs: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(inputs, 32, 3, stride, 1), nn.Conv2d(32, 32, 3, 1, 1)
        self.shortcut = nn.Sequential(*[nn.Conv2d(inputs, 32, 1, stride)] * (stride > 1))

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return (self.conv2(self.conv1(features).relu()) + self.shortcut(features)).relu()


def resnet4b() -> nn.Module:
    """The CIFAR-10 network of four residual blocks from the alpha-beta-CROWN verifier's benchmarks."""
    layers = OrderedDict(
        conv1=nn.Conv2d(3, 16, 3, 2, 1),
        relu=nn.ReLU(),
        layer1=nn.Sequential(_Block(16, 2), _Block(32, 1)),
        layer2=nn.Sequential(_Block(32, 2), _Block(32, 1)),
        flatten=nn.Flatten(),
        linear1=nn.Linear(512, 100),
        hidden=nn.ReLU(),
        linear2=nn.Linear(100, 10),
    )
    return nn.Sequential(layers)
