"""The batched augmentations against torchvision, image by image."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from torchvision.transforms import AutoAugment, v2
from torchvision.transforms.v2 import functional as TF

from fgvc_fast.data import adjustments, augment

SIDE = 40


def pictures(count, device):
    """Of differing brightness and contrast. The first has a flat channel, and the second only two values."""
    values = (torch.rand(count, 3, SIDE, SIDE) ** (3 * torch.rand(count, 3, 1, 1)) * 200 + 30).byte()
    values[0, 1], values[1] = 77, values[1] // 128 * 255
    return values.to(device, memory_format=torch.channels_last)


def changed(name, images, count=None):
    """The images after an augmentation, and the random numbers of each."""
    uniform = partial(augment.Draws(0, 0, len(images)).uniform, name)
    result = images.clone()
    augment.CHANGES[name](result, uniform)
    return result, uniform(count).T.tolist() if count else None


def assert_same(actual, expected, levels=1):
    """Where a value falls on a whole number or a half, float rounding may move it by a level."""
    difference = (actual.int() - torch.stack(expected).int()).abs()
    assert difference.max() <= levels
    assert (difference > 0).float().mean() < 0.01


@pytest.mark.parametrize(
    ("ours", "theirs", "parameters"),
    [
        (adjustments.brightness, TF.adjust_brightness, [0, 0.874, 1, 1.9]),
        (adjustments.saturation, TF.adjust_saturation, [0, 0.517, 1, 1.873]),
        (adjustments.contrast, TF.adjust_contrast, [0, 0.517, 1, 1.873]),
        (adjustments.sharpness, TF.adjust_sharpness, [0, 0.517, 2, 1.873]),
        (adjustments.blur, lambda image, sigma: TF.gaussian_blur(image, 5, [sigma]), [0.1, 0.6, 1, 2]),
        (adjustments.posterize, TF.posterize, [4, 1, 7, 8]),
        (adjustments.solarize, TF.solarize, [0, 255, 113.3, 170]),
        (adjustments.autocontrast, TF.autocontrast, None),
        (adjustments.equalize, TF.equalize, None),
    ],
)
def test_each_adjustment_is_torchvisions(ours, theirs, parameters, device):
    images = pictures(4, device)
    before = images.clone()
    if parameters is None:
        assert torch.equal(ours(images), theirs(images))
    else:
        actual = ours(images, torch.tensor(parameters, dtype=torch.float32, device=device))
        assert_same(actual, list(map(theirs, images, parameters)))
    assert torch.equal(images, before)


def test_affine_turns_scales_and_shifts_half_of_the_images(device):
    def expected(image, numbers):
        chance, turn, zoom, *moves = numbers
        shift = [round((0.2 * move - 0.1) * SIDE) for move in moves]
        warped = TF.affine(image, 30 * turn - 15, shift, 0.9 + 0.2 * zoom, [0, 0], v2.InterpolationMode.BILINEAR)
        return warped if chance < 0.5 else image

    images = pictures(20, device)
    actual, numbers = changed("affine", images, 5)
    assert_same(actual, list(map(expected, images, numbers)))


def test_colour_changes_brightness_and_saturation_in_either_order(device):
    def expected(image, numbers):
        order, light, vivid = numbers
        brighten = partial(TF.adjust_brightness, brightness_factor=0.874 + 0.252 * light)
        saturate = partial(TF.adjust_saturation, saturation_factor=0.5 + vivid)
        return brighten(saturate(image)) if order < 0.5 else saturate(brighten(image))

    images = pictures(20, device)
    actual, numbers = changed("colour", images, 3)
    assert_same(actual, list(map(expected, images, numbers)), levels=2)


def test_sharpness_and_blur_change_their_share_of_the_images(device):
    images = pictures(30, device)
    actual, numbers = changed("sharpness", images, 1)
    assert_same(actual, [TF.adjust_sharpness(x, 2) if u < 0.5 else x for x, (u,) in zip(images, numbers, strict=True)])
    actual, numbers = changed("blur", images, 2)
    pairs = zip(images, numbers, strict=True)
    assert_same(actual, [TF.gaussian_blur(x, 5, [0.1 + 1.9 * v]) if u < 0.2 else x for x, (u, v) in pairs])


def test_auto_augment_follows_torchvisions_policy(device):
    theirs, policies = v2.AutoAugment(), AutoAugment().policies

    def expected(image, numbers):
        pair = policies[int(numbers[0] * len(policies))]
        for (name, probability, level), chance, sign in zip(pair, numbers[1:3], numbers[3:], strict=True):
            magnitudes, signed = theirs._AUGMENTATION_SPACE[name]
            magnitude = 0 if level is None else magnitudes(10, SIDE, SIDE)[level].item()
            if chance < probability:
                done.add(name)
                magnitude *= -1 if signed and sign < 0.5 else 1
                image = theirs._apply_image_or_video_transform(
                    image, name, magnitude, theirs.interpolation, theirs._fill
                )
        return image

    images, done = pictures(400, device), set()
    actual, numbers = changed("auto_augment", images, 5)
    differences = (actual.int() - torch.stack(list(map(expected, images, numbers)))).abs()
    assert done == set(augment.OPERATIONS)
    # Equalising magnifies a level's rounding, and nearest-neighbour sampling has ties.
    assert (differences > 4).float().mean((1, 2, 3)).max() < 0.02


def test_noise_is_gaussian_clipped_and_differs_between_images(device):
    grey = torch.full((500, 3, SIDE, SIDE), 128, dtype=torch.uint8, device=device)
    grey = grey.contiguous(memory_format=torch.channels_last)
    noise = changed("noise", grey)[0].flatten(1).double().cpu() - 128
    noise = noise[noise.any(1)]
    assert 70 < len(noise) < 130
    assert noise.mean().item() == pytest.approx(0, abs=0.1)
    assert noise.std().item() == pytest.approx(0.03 * 255, rel=0.01)
    assert (noise.abs() > 15.5).double().mean().item() == pytest.approx(math.erfc(15.5 / 7.65 / 2**0.5), rel=0.05)
    assert np.abs(np.triu(np.corrcoef(noise), 1)).max() < 0.08
    assert changed("noise", grey * 0)[0].max() < 50
