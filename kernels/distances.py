"""How far an image has been moved: L2, L∞ and SSIM.

SSIM is as scikit-image defines it by default, with a 7×7 uniform window and sample covariances.
"""

from collections.abc import Sequence

import torch

WINDOW = 7
_AREA = WINDOW**2


def norms(noise: torch.Tensor) -> torch.Tensor:
    """[images, 2]: L2 and L∞."""
    return torch.stack([torch.linalg.vector_norm(noise.flatten(1), dim=1), largest(noise)], dim=1)


def largest(noise: torch.Tensor) -> torch.Tensor:
    """Each image's L∞, without the temporary that `abs` would make."""
    return torch.maximum(noise.flatten(1).amax(dim=1), -noise.flatten(1).amin(dim=1))


class Similarity:
    """The window statistics of two batches of [0, 1] images, from which SSIM follows in any units."""

    def __init__(self, first: torch.Tensor, second: torch.Tensor) -> None:
        # In levels the window sums of 8-bit images are exact in float32, which keeps the variances accurate.
        first, second = first * 255, second * 255
        gap = first - second
        sum_first, sum_second = _window_sums(first), _window_sums(second)
        sum_gap = sum_first - sum_second
        self._means = sum_first / (255 * _AREA), sum_second / (255 * _AREA)
        scale = 255**2 * _AREA * (_AREA - 1)
        products = _window_sums(first * second).double().mul_(_AREA).sub_(sum_first.double().mul_(sum_second))
        self._covariance = products.float() / scale
        self._gap_variance = (_window_sums(gap * gap) * _AREA - sum_gap * sum_gap) / scale

    def ssim(self, data_range: float, mean: Sequence[float] = (0.0,), std: Sequence[float] = (1.0,)) -> torch.Tensor:
        """One value per image, for pixels expressed as (pixel − mean) / std."""
        shift, unit = (self._covariance.new_tensor(values).view(-1, 1, 1) for values in (mean, std))
        first, second = (means - shift for means in self._means)
        luminance = (first * second).mul_(2).add_((0.01 * data_range * unit) ** 2)
        structure = (self._covariance * 2).add_((0.03 * data_range * unit) ** 2)
        windows = luminance * structure / (luminance + (first - second) ** 2) / (structure + self._gap_variance)
        return windows.mean(dim=(1, 2, 3), dtype=torch.float64)


def _window_sums(images: torch.Tensor) -> torch.Tensor:
    for axis in (-2, -1):
        length = images.shape[axis] - WINDOW + 1
        total = images.narrow(axis, 0, length).clone()
        for start in range(1, WINDOW):
            total += images.narrow(axis, start, length)
        images = total
    return images
