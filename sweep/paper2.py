"""The units in which paper 2 measured SSIM, which the column `noise_rate_paper` follows."""

_DATA_RANGE = 2.0
_CIFAR_MEAN, _CIFAR_STD = (0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)


def ssim_units(shape: tuple[int, ...]) -> tuple:
    """Gives the data range and, for an image of CIFAR's shape, the mean and std that the paper normalised it by."""
    return (_DATA_RANGE, _CIFAR_MEAN, _CIFAR_STD) if shape == (3, 32, 32) else (_DATA_RANGE,)
