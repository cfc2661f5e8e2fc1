"""The units in which paper 2 measured SSIM, which the column `noise_rate_paper` follows."""

SSIM_RANGE = 2.0
# By the shape of an image: the mean and std that the paper first normalised it by. It did so only for CIFAR.
SSIM_NORMALISATION: dict[tuple[int, ...], tuple] = {(3, 32, 32): ((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010))}
