"""Ties, extremes and degenerate inputs: where other libraries' users have been bitten."""

import numpy as np
import pytest
import torch

from fgvc_fast import ops
from fgvc_fast.testing import cases
from fgvc_fast.testing.comparison import assert_matches_reference, run

pytestmark = pytest.mark.with_reference
both_layouts = pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["nchw", "nhwc"])


@both_layouts
def test_tied_channels_give_the_first_the_gradient(layout, kernel_device):
    x = torch.ones(1, 5, 3, 7, device=kernel_device).to(memory_format=layout).requires_grad_()
    ops.cross_channel_max_pool(x, 2).sum().backward()
    assert x.grad.sum((0, 2, 3)).tolist() == [21, 0, 21, 0, 0]


@both_layouts
def test_the_first_nan_beats_infinity(layout, kernel_device):
    x = torch.tensor([[-torch.inf, torch.inf, torch.nan, torch.nan], [-torch.inf] * 4], device=kernel_device)
    x = x.T.reshape(1, 4, 1, 2).contiguous(memory_format=layout).requires_grad_()
    out = ops.cross_channel_max_pool(x, 1)
    out.sum().backward()
    torch.testing.assert_close(out.flatten().cpu(), torch.tensor([torch.nan, -torch.inf]), equal_nan=True)
    assert x.grad[0, :, 0].T.tolist() == [[0, 0, 1, 0], [1, 0, 0, 0]]


@both_layouts
def test_tied_positions_give_the_first_the_gradient(layout, kernel_device):
    case = cases.excite((2, 3, 17, 17), 1, 2, pool="max")
    x, *weights = case.arguments(kernel_device)
    assert_matches_reference(case, ((x.clamp(max=1) - 2).to(memory_format=layout), *weights))


@both_layouts
@pytest.mark.parametrize(
    "change", [torch.relu, torch.zeros_like, lambda x: -x.abs(), lambda x: 20 * x, lambda x: x + 1e6]
)
def test_mutual_channel_loss_of_tied_negative_and_peaked_maps(change, layout, kernel_device):
    case = cases.mutual_channel((2, 7, 3, 6), 3)
    x, *rest = case.arguments(kernel_device)
    assert_matches_reference(case, (change(x).contiguous(memory_format=layout), *rest))


@pytest.mark.parametrize("term", [0, 1])
def test_one_mutual_channel_term_alone(term, kernel_device):
    case = cases.mutual_channel((2, 7, 3, 6), 3)
    assert_matches_reference(lambda *arguments: case(*arguments)[term], case.arguments(kernel_device))


@pytest.mark.parametrize("label", [3, -1, -100, 2**32])
def test_a_label_out_of_range(label, kernel_device, request):
    arguments = torch.randn(2, 6, 2, 2, device=kernel_device), torch.tensor([0, label], device=kernel_device), 3
    if "gpu" in request.node.callspec.params["kernel_device"]:
        assert ops.mutual_channel_loss(*arguments)[0].isnan()
    else:
        with pytest.raises(RuntimeError, match=f"{label} is out of bounds"):
            ops.mutual_channel_loss(*arguments)


@pytest.mark.parametrize("eps", [1e-5, 0])
def test_bilinear_pool_of_zeros_is_zero(eps, kernel_device):
    results = run(lambda x: ops.bilinear_pool(x, eps=eps), (torch.zeros(1, 4, 3, 3, device=kernel_device),))
    assert all(result.eq(0).all() for result in results)


def test_bilinear_pool_of_signed_features_and_dead_channels(kernel_device):
    x = torch.randint(-3, 4, (2, 9, 4, 4), device=kernel_device).float()  # exact sums, some of them 0
    x[:, 2] = 0
    assert_matches_reference(ops.bilinear_pool, (x,))


@pytest.mark.parametrize("value", [10, 300])
def test_bilinear_pool_does_not_overflow_float16(value, kernel_device):
    x = torch.full((1, 8, 28, 28), value, dtype=torch.float16, device=kernel_device)
    assert_matches_reference(ops.bilinear_pool, (x,))
    x[:, 0] = 1e-3  # and its smallest outputs underflow
    assert_matches_reference(ops.bilinear_pool, (x,))


@pytest.mark.parametrize("trained", [0, 1])
@pytest.mark.parametrize("case", [cases.bilinear((2, 3, 2, 3), 5), cases.distances("cosine", 4, 3, 5)], ids=str)
def test_two_inputs_of_different_layout_and_dtype_with_one_gradient(case, trained, kernel_device):
    pair = [case.arguments(kernel_device, torch.bfloat16, channels_last=True)[0], case.arguments(kernel_device)[1]]
    other = pair[1 - trained]

    def call(tensor):
        return case(tensor, other) if trained == 0 else case(other, tensor)

    assert_matches_reference(call, (pair[trained],))


def picks(device, scores, boxes, k, threshold=0.25, dtype=torch.float32):
    scores, boxes = torch.tensor([scores], device=device), torch.tensor(boxes, dtype=dtype, device=device)
    return ops.anchor_nms(scores, boxes, k, threshold)[0].tolist()


def test_nms_areas_do_not_overflow_float16(kernel_device):
    assert picks(kernel_device, [1.0, 0.5], [[0, 0, 300, 300], [1, 1, 301, 301]], 2, dtype=torch.float16) == [0, -1]


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64], ids=str
)
def test_nms_suppresses_at_exactly_the_threshold(dtype, kernel_device):
    assert picks(kernel_device, [1.0, 0.5], [[0, 0, 4, 4], [0, 0, 4, 1]], 2, 0.25, dtype) == [0, -1]
    assert picks(kernel_device, [1.0, 0.5], [[0, 0, 90, 90], [0, 0, 90, 9]], 2, 0.1, dtype) == [0, -1]
    assert picks(kernel_device, [1.0, 0.5], [[0, 0, 4, 4], [0, 0, 4, 1]], 2, 0.2501, dtype) == [0, 1]


def test_nms_pads_after_identical_boxes(kernel_device):
    assert picks(kernel_device, [1.0] * 4, [[0, 0, 4, 4]] * 4, 3) == [0, -1, -1]


def test_nms_orders_special_scores(kernel_device):
    scores = [torch.nan, -torch.inf, -0.0, 0.0, torch.inf, -1.0, -2.0]
    assert picks(kernel_device, scores, [[0, 0, 0, 0]] * 7, 7) == [4, 2, 3, 5, 6, 1, -1]


def test_nms_with_more_anchors_than_shared_memory_holds(kernel_device):
    case = cases.nms(2, 8200, 3, 0.25)
    assert_matches_reference(case, case.arguments(kernel_device))


@pytest.mark.parametrize("labels", [[3, 3, 3, 3], [0, 1, 2, 3], [2**40, 0, 2**40, -5]], ids=str)
@pytest.mark.parametrize("branches", [1, 2])
def test_npair_with_empty_sets_and_any_labels(labels, branches, kernel_device):
    arguments = torch.randn(4, branches, 5, device=kernel_device), torch.tensor(labels, device=kernel_device)
    assert_matches_reference(ops.npair_loss, arguments)


def test_npair_with_products_near_ten_thousand(kernel_device):
    features = 10.0 * torch.randint(-7, 8, (6, 2, 8), device=kernel_device)
    labels = torch.arange(6, device=kernel_device) // 2
    assert_matches_reference(lambda *arguments: ops.npair_loss(*arguments, metric="dot"), (features, labels))


def test_a_zero_vector_has_no_direction_and_no_gradient(kernel_device):
    x = torch.randn(3, 4, device=kernel_device).half()
    x[1] = 0
    distances, grad = run(lambda x: ops.pairwise_distances(x, metric="cosine"), (x,))
    assert distances[1].tolist() == [1, 1, 1]
    assert grad[1].tolist() == [0, 0, 0, 0]
    assert grad.isfinite().all()


def test_euclidean_distances_are_never_negative(kernel_device):
    x = (100 * torch.randn(9, 33, device=kernel_device)).repeat(2, 1)
    distances = ops.pairwise_distances(x)
    assert distances.min() == 0
    assert distances.diagonal().eq(0).all()


@both_layouts
def test_crops_of_degenerate_boxes(layout, kernel_device):
    images = torch.randn(1, 2, 6, 7, device=kernel_device).to(memory_format=layout)
    nothing = [[3, 1, 3, 5], [1, 5, 4, 2], [50, 50, 60, 60], [-9, -9, 0, 0]]
    others = [[2, 3, 3, 4], [0, 0, 2, 6], [0, 0, 2**62, 2**40], [-(2**62), -(2**62), 7, 6]]
    boxes = torch.tensor([nothing + others], device=kernel_device)
    assert_matches_reference(ops.crop_regions, (images, boxes, 5))
    crops = ops.crop_regions(images, boxes, 5)[0]
    assert crops[:4].eq(0).all()
    assert torch.equal(crops[4], images[0, :, 3, 2, None, None].expand(-1, 5, 5))


def test_a_crop_reads_nothing_outside_its_box(kernel_device):
    images = torch.full((1, 1, 8, 8), torch.nan, device=kernel_device)
    images[..., 2:6, 1:5] = 1
    crop = ops.crop_regions(images, torch.tensor([[[1, 2, 5, 6]]], device=kernel_device), 7)
    torch.testing.assert_close(crop, torch.ones_like(crop))


def test_rollout_of_views_into_a_fused_projection(kernel_device):
    layers = [torch.randn(2, 21, 3, 2, 8, device=kernel_device).bfloat16().permute(2, 0, 3, 1, 4) for _ in range(2)]
    assert_matches_reference(ops.attention_rollout, ([qkv[0] for qkv in layers], [qkv[1] for qkv in layers]))


def test_the_root_of_euclidean_distances_has_the_right_gradient(kernel_device):
    x = torch.randn(9, 33, device=kernel_device)
    assert_matches_reference(lambda x: (ops.pairwise_distances(x) + 1e-12).sqrt(), (x,))


def test_euclidean_distances_can_be_masked_in_place(kernel_device):
    x = torch.randn(5, 3, device=kernel_device)
    assert_matches_reference(lambda x: ops.pairwise_distances(x).fill_diagonal_(torch.inf).amin(1), (x,))


def test_counts_and_fractions_may_be_numpy_numbers(kernel_device):
    x = torch.randn(1, 4, 2, 2, device=kernel_device)
    assert torch.equal(ops.cross_channel_max_pool(x, np.int64(2)), ops.cross_channel_max_pool(x, 2))
    assert torch.equal(ops.bilinear_pool(x, eps=np.float32(0.5)), ops.bilinear_pool(x, eps=0.5))


def test_squares_are_flipped_slices_of_their_pictures(kernel_device):
    wide, tall = (torch.randint(256, (*shape, 3), dtype=torch.uint8) for shape in ((7, 12), (9, 8)))
    pixels = torch.cat([wide.flatten(0, 1), tall.flatten(0, 1)]).to(kernel_device)
    windows = torch.tensor([[5, 12, 0, 0], [5, 12, 1, 0], [84 + 17, 8, 0, 1], [84 + 17, 8, 1, 1]], device=kernel_device)
    expected = torch.stack([wide[:, 5:], wide[:, 5:].flip(1), tall[2:, 1:].flip(0), tall[2:, 1:].flip(0, 1)])
    actual = ops.crop_normalize(pixels, windows, 7, mean=(1, 2, 3), std=(2, 4, 8))
    assert actual.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(actual.cpu().movedim(1, 3), (expected - torch.tensor([1.0, 2, 3])) / torch.tensor([2, 4, 8]))


@pytest.mark.parametrize("size", [1, 3, 4, 8, 15, 16, 17])
def test_squares_of_bytes_are_copied_and_mirrored_exactly(size, kernel_device):
    picture = torch.randint(256, (size, size, 3), dtype=torch.uint8, device=kernel_device)
    windows = torch.tensor([[0, size, 0, 0], [0, size, 1, 0]], device=kernel_device)
    actual = ops.crop_normalize(picture.flatten(0, 1), windows, size, dtype=torch.uint8)
    assert torch.equal(actual.movedim(1, 3), torch.stack([picture, picture.flip(1)]))


@pytest.mark.parametrize("count", [16, 0])
def test_squares_outside_the_pixels_are_zero(count, kernel_device):
    places = [(-1, 4), (1, 4), (0, 5), (12, -4), (2**63 - 1, 4), (0, 2**63 // 3 + 1)]
    windows = torch.tensor([[*place, 1, 0] for place in places], device=kernel_device)
    pixels = torch.ones(count, 3, dtype=torch.uint8, device=kernel_device)
    assert ops.crop_normalize(pixels, windows, 4, mean=(5, 5, 5)).count_nonzero() == 0


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_batch_norm_is_torchs_and_its_variance_survives_a_large_mean(layout, kernel_device):
    x = (torch.randn(4, 5, 9, 11) + 1e4).to(kernel_device, memory_format=layout)
    norm = torch.nn.BatchNorm2d(5, momentum=0.3).to(kernel_device)
    exact = torch.nn.BatchNorm2d(5, momentum=0.3).to(kernel_device, torch.float64)
    running = {"running_mean": norm.running_mean, "running_var": norm.running_var, "momentum": 0.3}
    for training in (True, False):
        out = ops.fused_batch_norm(x, norm.weight, norm.bias, training=training, **running)
        # float32 holds a mean of 1e4 to 5e-4. The textbook E[x²] − E[x]² would be wrong by about 8.
        torch.testing.assert_close(out.double(), exact.train(training)(x.double()), rtol=1e-5, atol=2e-3)
        torch.testing.assert_close(norm.running_var.double(), exact.running_var, rtol=1e-5, atol=0)
        torch.testing.assert_close(norm.running_mean.double(), exact.running_mean, rtol=1e-6, atol=0)


def test_batch_norm_passes_the_gradient_of_a_gate_that_is_used_alone(kernel_device):
    def squeezed(x, weight, bias):
        seen = []
        ops.fused_batch_norm(x, weight, bias, gate=lambda means: seen.append(means) or means.sigmoid())
        return seen[0]

    assert_matches_reference(squeezed, cases.batch_norm((3, 5, 2, 3)).arguments(kernel_device))


def test_batch_norm_of_more_images_than_its_sums_take_in_one_step(kernel_device):
    case = cases.batch_norm((33, 2, 20, 20), gate=cases.smooth_gate)
    assert_matches_reference(case, case.arguments(kernel_device, channels_last=True))
