import io

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from sweep.defenses import BitSqueeze, Chain, Jpeg, Median
from sweep.kernels.distances import Similarity
from sweep.kernels.jpeg import jpeg_round_trip
from sweep.testing.harness import DEVICE, pictures

shapes = st.sampled_from([(1, 28, 28), (3, 17, 31), (3, 32, 32)])


def defended(defense, images):
    return defense.apply((torch.from_numpy(images) / 255).to(DEVICE)).cpu().numpy()


@given(shapes, st.integers(1, 8))
def test_bit_squeezing_matches_its_formula(shape, bits):
    images, top = pictures(2, shape), 2**bits - 1
    np.testing.assert_allclose(defended(BitSqueeze(bits), images), np.round(images / 255 * top) / top, atol=1e-6)


@given(shapes)
def test_the_median_of_four_looks_down_and_right_and_takes_the_lower_middle(shape):
    images = pictures(2, shape)
    down, right = ([*range(1, side), side - 2] for side in shape[1:])
    window = [images, images[:, :, down], images[..., right], images[:, :, down][..., right]]
    np.testing.assert_allclose(defended(Median(2), images) * 255, np.sort(window, axis=0)[1], atol=1e-4)


@given(shapes, st.sampled_from([3, 5]))
def test_an_odd_median_matches_scipy(shape, size):
    from scipy.ndimage import median_filter

    images = pictures(2, shape)
    expected = median_filter(images, (1, 1, size, size), mode="mirror")
    np.testing.assert_allclose(defended(Median(size), images) * 255, expected, atol=1e-4)


@given(shapes, st.integers(1, 100))
def test_jpeg_matches_pillow(shape, quality):
    images, file = pictures(1, shape), io.BytesIO()
    Image.fromarray(images[0].transpose(1, 2, 0).squeeze()).save(file, "JPEG", quality=quality)
    ours = defended(Jpeg(quality), images)[0].transpose(1, 2, 0).squeeze()
    np.testing.assert_allclose(ours * 255, np.asarray(Image.open(file)), atol=1e-4)


@given(shapes, st.sampled_from([1, 8, 255]), st.sampled_from([(1.0, 0.0, 1.0), (2.0, 0.0, 1.0), (2.0, 0.48, 0.2)]))
def test_ssim_matches_scikit_image(shape, reach, units):
    metrics = pytest.importorskip("skimage.metrics")
    data_range, mean, std = units
    first = np.sort(pictures(1, shape), axis=-1) / 255
    second = (first + np.random.default_rng(0).integers(-reach, reach + 1, first.shape) / 255).clip(0, 1)
    pair = [(image[0] - mean) / std for image in (first, second)]
    expected = metrics.structural_similarity(*pair, data_range=data_range, channel_axis=0)
    ours = Similarity(*(torch.tensor(image, dtype=torch.float32, device=DEVICE) for image in (first, second)))
    assert ours.ssim(data_range, [mean], [std]).item() == pytest.approx(expected, abs=2e-6)


@settings(max_examples=150)
@given(st.sampled_from([1, 3]), st.integers(1, 50), st.integers(1, 50), st.integers(1, 100), st.integers(1, 8))
def test_the_batched_jpeg_gives_pillows_very_pixels(channels, height, width, quality, smoothness):
    coarse = torch.from_numpy(pictures(2, (channels, -(-height // smoothness), -(-width // smoothness)))).float()
    levels = torch.nn.functional.interpolate(coarse, (height, width), mode="bilinear").round().to(DEVICE)
    assert torch.equal(jpeg_round_trip(levels, quality).float(), (Jpeg(quality).apply(levels / 255) * 255).round())


def test_bpda_sees_the_defended_image_and_passes_the_gradient_back_unchanged():
    images = (torch.from_numpy(pictures(2)) / 255).to(DEVICE).requires_grad_()
    defended, slopes = Chain((BitSqueeze(2), Jpeg())).apply_with_gradient(images), torch.rand_like(images)
    assert torch.equal(defended, Jpeg().apply(BitSqueeze(2).apply(images.detach())))
    assert torch.equal(torch.autograd.grad(defended, images, slopes)[0], slopes)
