"""A peer's attack as an `outside` function. Workers import what this file does, so it holds nothing else."""

import torch
import torchattacks


def bim(model: torch.nn.Module, images: torch.Tensor, labels: torch.Tensor, steps: int) -> torch.Tensor:
    return torchattacks.BIM(model, steps=steps)(images, labels)
