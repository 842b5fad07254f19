"""The adjustments' CPU kernels against their references, on every instruction set."""

from functools import partial

import numpy as np
import pytest
import torch

from fgvc_fast import _C, use_backend
from fgvc_fast.data import adjustments, augment, in_place
from fgvc_fast.ops import _backend

SIDES = [1, 2, 3, 4, 5, 7, 16, 17, 33, 90]
CHOSEN = torch.tensor([0, 1, 3, 4, 6])  # of 7
FACTORS = [0, 0.517, 1, 1.873, 2]
TURNS = augment.affine_matrices(np.array([0, 30, -13.3, 90, 200]))
MOVES = augment.affine_matrices(np.array([0, 15, -7, 3, 45]), np.array([1, 0.9, 1.1, 1e-9, 0.3]), np.eye(5, 2, -1) / 7)

# The reference, and its parameters for the chosen images.
CASES = {
    "autocontrast": (adjustments.autocontrast, []),
    "blur": (adjustments.blur, [[0.1, 0.14, 0.6, 1, 2]]),
    "brightness": (adjustments.brightness, [FACTORS]),
    "contrast": (adjustments.contrast, [FACTORS]),
    "equalize": (adjustments.equalize, []),
    "invert": (torch.bitwise_not, []),
    "noise": (adjustments.noise, [[0, 1, 77, 4096, adjustments.NOISE_PATTERNS - 1]]),
    "posterize": (adjustments.posterize, [[4, 1, 7, 8, 5]]),
    "rotate": (adjustments.warp_nearest, [TURNS]),
    "saturation": (adjustments.saturation, [FACTORS]),
    "sharpness": (adjustments.sharpness, [FACTORS]),
    "shear": (adjustments.warp_nearest, [augment._shear_matrices(np.array([0, 0.3, -0.3, 1 / 6, 0.5]))]),
    "solarize": (adjustments.solarize, [[0, 255, 113.3, 170, 1]]),
    "warp_bilinear": (adjustments.warp_bilinear, [MOVES]),
    "warp_nearest": (adjustments.warp_nearest, [MOVES]),
}


@pytest.fixture(params=_C.instruction_sets())
def instruction_set(request):
    default = _C.instruction_set()
    _backend.set_instruction_set(request.param)
    yield
    _backend.set_instruction_set(default)


def pictures(count, side):
    """[count, side, side, 3]. The first has a flat channel, the second two values, and the last a narrow range."""
    pixels = (torch.rand(count, side, side, 3) ** (3 * torch.rand(count, 1, 1, 3)) * 255.9).byte()
    pixels[0, ..., 1], pixels[1], pixels[-1] = 77, pixels[1] // 128 * 255, pixels[-1] // 3 + 40
    return pixels


def case(name):
    adjust, parameters = CASES[name]
    return adjust, [torch.tensor(each, dtype=torch.float32).contiguous() for each in parameters]


def test_every_kernel_has_a_case():
    assert {adjust for adjust, _ in CASES.values()} == set(in_place.KERNELS)


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("name", CASES)
def test_kernels_give_the_references_bytes_and_touch_nothing_else(name):
    adjust, parameters = case(name)
    for side in SIDES:
        guarded = pictures(9, side)
        guarded[1:8] = pictures(7, side)
        expected, pixels = guarded.clone(), guarded[1:8]
        if name == "blur" and side < 3:  # too small for the reference to reflect; a flat image stays as it is
            expected[1:8] = pixels[:] = pixels[:, :1, :1].clone()
        else:
            expected[1 + CHOSEN] = adjust(pixels[CHOSEN].movedim(3, 1), *parameters).movedim(1, 3)
        in_place.KERNELS[adjust](pixels, CHOSEN, *parameters)
        difference = (guarded.int() - expected).abs()
        if name == "warp_bilinear":  # torch fuses products where the processor can
            assert difference.max() <= 1, side
            assert difference.count_nonzero() <= 1 + 1e-3 * difference.numel(), side
        else:
            assert not difference.any(), side


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("name", CASES)
def test_bytes_do_not_depend_on_threads_batch_or_instruction_set(name, monkeypatch):
    adjust, parameters = case(name)
    together = pictures(7, 67)
    alone = together.clone()
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    in_place.KERNELS[adjust](together, CHOSEN, *parameters)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    _backend.set_instruction_set("baseline")
    for row, index in enumerate(CHOSEN):
        in_place.KERNELS[adjust](alone[index][None], CHOSEN[:1], *(each[row][None] for each in parameters))
    assert torch.equal(together, alone)


@pytest.mark.parametrize("name", augment.CHANGES)
def test_the_back_end_chooses_between_kernels_and_references(name, monkeypatch):
    def changed(images):
        augment.CHANGES[name](images, partial(augment.Draws(0, 0, len(images)).uniform, name))
        return images

    images = pictures(100, 21).movedim(3, 1)
    with monkeypatch.context() as patch:
        patch.setattr(in_place, "KERNELS", {})
        with use_backend("reference"):
            expected = changed(images.clone())
        assert torch.equal(changed(images.contiguous()), expected)  # a layout that the kernels cannot take
    monkeypatch.delattr(torch, "_foreach_copy_")  # which puts a reference's results back
    torch.testing.assert_close(changed(images), expected, rtol=0, atol=int(name == "affine"))
