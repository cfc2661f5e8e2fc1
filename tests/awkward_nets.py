"""Models that a trace, a folded copy or a shared batch would get wrong. Jobs name them as factories."""

import random

import torch
from torch import nn

from sweep.testing.nets import convnet


class _Steps(torch.autograd.Function):
    @staticmethod
    def forward(_, values):
        return (values * 64).floor() / 64

    @staticmethod
    def backward(_, slopes):
        return slopes


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, _, _, self.shrink, _, self.head = convnet().eval()

    def features(self, images):
        return self.norm(self.conv(images))

    def forward(self, images):
        return self.head(self.shrink(self.features(images).relu()).flatten(1))


class StraightThrough(Base):
    def features(self, images):
        return _Steps.apply(super().features(images))


class BackwardHook(Base):
    """The hook undoes a step that turns the gradient around."""

    def __init__(self):
        super().__init__()
        self.norm.register_full_backward_hook(lambda _, slopes, __: (-slopes[0],))

    def features(self, images):
        features = super().features(images)
        return 2 * features.detach() - features


class TensorHook(Base):
    def features(self, images):
        features = super().features(images)
        if features.requires_grad:
            features.register_hook(torch.neg)
        return 2 * features.detach() - features


class ForwardHook(Base):
    def __init__(self):
        super().__init__()
        self.norm.register_forward_hook(lambda _, __, features: features.flip(1))


class Frozen(Base):
    """torch.fx does not record `no_grad`, so a folded copy has the same logits and another gradient."""

    def features(self, images):
        with torch.no_grad():
            detour = super().features(images)
        return 3 * detour - 2 * super().features(images)


class Unexportable(Base):
    """ONNX has no Bessel function."""

    def forward(self, images):
        return super().forward(torch.special.i0e(images))


class Branch(Base):
    """Images with a black corner have their classes in another order."""

    def forward(self, images):
        logits = super().forward(images)
        dark = images[:, :, 0, 0].amax(dim=1) < 0.2
        return torch.where(dark[:, None], logits.flip(1), logits) if dark.any() else logits


class InPlace(Base):
    def forward(self, images):
        images[:, 0] *= 0.5
        return super().forward(images.add_(0.1))


class View(Base):
    def forward(self, images):
        return self.head(self.shrink(self.features(images).relu()).view(-1, 8 * 36))


class Centred(Base):
    """Takes away the mean of the whole batch."""

    def forward(self, images):
        return super().forward(images - images.mean(dim=(0, 2, 3), keepdim=True) + 0.5)


class Fickle(Base):
    """Gives 3% of its answers in another order, by a generator that nothing else can see."""

    def __init__(self):
        super().__init__()
        self.luck = random.Random(0)

    def forward(self, images):
        logits = super().forward(images)
        return torch.stack([row.roll(1) if self.luck.random() < 0.03 else row for row in logits])


class Masked(Base):
    """Rules a class out, as an evaluation on some of the classes does."""

    def forward(self, images):
        return super().forward(images) + images.new_tensor([0, 0, 0, 0, -1e9])
