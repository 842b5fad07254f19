import copy
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import forward_ad

from fgvc_fast import _C, nn, ops
from fgvc_fast.ops import _backend, _registration
from fgvc_fast.ops.conv2d import KERNEL_DTYPES, folded, linear
from fgvc_fast.testing.comparison import assert_matches_reference, run

from .test_contract import scattered

BUILDS = [(name, dtype) for name in _C.instruction_sets() for dtype in KERNEL_DTYPES.get(name, (torch.float32,))]
# (batch, inputs, height, width), outputs, filter, stride, padding, dilation
LAYERS = {
    "pointwise": ((2, 64, 5, 7), 96, (1, 1), 1, 0, 1),
    "pointwise, strided": ((2, 32, 7, 6), 64, (1, 1), 2, 0, 1),
    "pointwise, in several blocks": ((1, 1056, 3, 3), 544, (1, 1), 1, 0, 1),
    "pointwise, in several segments": ((3, 32, 47, 45), 32, (1, 1), 1, 0, 1),
    "Winograd": ((2, 64, 6, 8), 32, (3, 3), 1, 1, 1),
    "Winograd, odd sides": ((3, 32, 7, 5), 96, (3, 3), 1, 1, 1),
    "Winograd, one pixel": ((1, 32, 1, 1), 32, (3, 3), 1, 1, 1),
    "Winograd, in several blocks": ((1, 288, 4, 3), 288, (3, 3), 1, 1, 1),
    "Winograd, in several chunks and segments": ((2, 32, 113, 111), 32, (3, 3), 1, 1, 1),
    "strided": ((2, 32, 9, 8), 64, (3, 3), 2, 1, 1),
    "dilated": ((1, 32, 7, 7), 32, (3, 3), 1, 2, 2),
    "unpadded": ((4, 64, 3, 3), 32, (3, 3), 1, 0, 1),
    "a stride beyond the map": ((2, 32, 2, 3), 32, (2, 1), 4, 1, 1),
}


@pytest.fixture(params=BUILDS, ids=lambda build: f"{build[0]}-{build[1]}")
def dtype(request, monkeypatch):
    """Runs the test on each build of the kernel, even those that `conv2d` does not choose."""
    default = _backend.instruction_set
    name, dtype = request.param
    monkeypatch.setitem(KERNEL_DTYPES, name, (dtype,))
    _backend.set_instruction_set(name)
    yield dtype
    _backend.set_instruction_set(default)


@pytest.fixture(autouse=True)
def _kernel_on_any_processor(monkeypatch):
    monkeypatch.setitem(KERNEL_DTYPES, "baseline", (torch.float32,))


def maps(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype, memory_format=torch.channels_last)


def case(layer, dtype=torch.float32):
    shape, outputs, taps, stride, padding, dilation = layer
    tensors = maps(*shape, dtype=dtype), maps(outputs, shape[1], *taps, dtype=dtype), torch.randn(outputs).to(dtype)
    return partial(ops.conv2d, stride=stride, padding=padding, dilation=dilation), tensors


def kernels_in(call):
    """Each launch's op and arguments."""
    with mock.patch.object(_registration, "launch", wraps=_registration.launch) as launch:
        call()
    return [(getattr(torch.ops.fgvc_fast, c.args[1]).default, c.args[3][:-1]) for c in launch.call_args_list]


@pytest.mark.parametrize("name", LAYERS)
def test_matches_float64(name, dtype):
    call, tensors = case(LAYERS[name], dtype)
    assert len(kernels_in(lambda: run(call, tensors))) == 3
    assert_matches_reference(call, tensors)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.data())
def test_any_geometry_gives_exact_sums_of_small_integers(data):
    def draw(low, high):
        return data.draw(st.integers(low, high))

    taps, movement = (draw(1, 4), draw(1, 4)), (draw(1, 3), draw(0, 3), draw(1, 3))
    sides = [max(movement[2] * (count - 1) + 1 - 2 * movement[1], 1) + draw(0, 6) for count in taps]
    call, tensors = case(((draw(1, 3), 32 * draw(1, 2), *sides), 32 * draw(1, 3), taps, *movement))
    tensors = [each.round() for each in tensors]
    with ops.use_backend("reference"):
        expected = run(call, [each.double() for each in tensors])
    torch.testing.assert_close(run(call, tensors), expected, atol=0, rtol=0, check_dtype=False)


@pytest.mark.parametrize("name", [name for name in LAYERS if "several" in name])
def test_bits_depend_neither_on_the_threads_nor_on_the_batch(name, dtype):
    call, (x, *parameters) = case(LAYERS[name], dtype)
    default, results = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(run(call, (x, *parameters))[:3])
    finally:
        torch.set_num_threads(default)
    torch.testing.assert_close(*results, atol=0, rtol=0)
    assert torch.equal(call(x[-1:], *parameters), results[0][0][-1:])


def test_any_strides_give_the_same_bits():
    call, (x, weight, bias) = case(LAYERS["Winograd, odd sides"])
    sliced = torch.cat([x, x], 1).contiguous(memory_format=torch.channels_last)[:, :32]
    strided = run(call, (sliced, weight.contiguous(), scattered(bias)), scattered)
    torch.testing.assert_close(strided[:3], run(call, (x, weight, bias))[:3], atol=0, rtol=0)


@pytest.mark.parametrize("name", ["Winograd, odd sides", "strided", "pointwise"])
@pytest.mark.parametrize("adds", [False, True])
def test_the_folded_form_is_right_and_keeps_nan_in_its_place(name, adds, dtype):
    shape, outputs, taps, *movement = LAYERS[name]
    conv, x = torch.nn.Conv2d(shape[1], outputs, taps, *movement).requires_grad_(False), maps(*shape, dtype=dtype)
    x[1, 3, 2, 2] = torch.nan
    norm = torch.nn.BatchNorm2d(outputs, eps=0.1).eval().requires_grad_(False)
    for vector in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        vector.uniform_(0.5, 1.5)
    plain = norm(conv(x.float()))
    residual = torch.randn(plain.shape).to(dtype) if adds else None
    expected = (plain + (residual if adds else 0)).relu()
    actual = folded(conv.to(dtype), norm, x, residual, relu=True)
    tolerance = 1e-5 if dtype is torch.float32 else 5e-2
    torch.testing.assert_close(actual.float(), expected, atol=tolerance, rtol=tolerance, equal_nan=True)
    with pytest.raises(ValueError, match="residual must have shape"):
        folded(conv, norm, x, plain[:1], relu=True)
    with pytest.raises(ValueError, match=f"after {outputs} channels has 16"):
        folded(conv, torch.nn.BatchNorm2d(16).requires_grad_(False), x, None, relu=True)


def test_autocast_casts_the_maps_and_keeps_the_weights_gradient_in_float32():
    call, tensors = case(LAYERS["Winograd"])
    cast = torch.autocast("cpu", torch.bfloat16)(call)
    assert [each.dtype for each in run(cast, tensors)] == [torch.bfloat16, *[torch.float32] * 3]
    assert_matches_reference(cast, tensors)


@pytest.mark.parametrize(
    "options",
    [{"groups": 8}, {"padding": "same"}, {"stride": (1, 2)}, {"padding": 1, "padding_mode": "reflect"}, {"padding": 1}],
    ids=str,
)
@pytest.mark.parametrize("shape", [(2, 32, 5, 6), (2, 32, 3, 3), (0, 32, 5, 6), (32, 5, 6)], ids=str)
def test_the_layer_is_torchs_for_any_arguments(options, shape):
    ours, theirs = nn.Conv2d(32, 64, 3, **options), torch.nn.Conv2d(32, 64, 3, **options)
    theirs.load_state_dict(ours.state_dict())
    for x in (torch.randn(shape), maps(*shape) if len(shape) == 4 else torch.randn(shape)):
        torch.testing.assert_close(run(ours, [x]), run(theirs, [x]))
        assert ours(x).is_contiguous() == theirs(x).is_contiguous()


@pytest.mark.parametrize(
    "change",
    [
        {"weight": maps(32, 64, 3, 3)},
        {"weight": maps(32, 32, 7, 7)},
        {"weight": maps(32, 32, 3, 3, dtype=torch.bfloat16)},
        {"bias": torch.zeros(16)},
        {"weight": maps(32, 4, 3, 3), "groups": 0},
        {"stride": 0},
        {"padding": -1},
    ],
)
def test_malformed_calls_get_torchs_errors(change):
    arguments = {"weight": maps(32, 32, 3, 3)} | change
    with pytest.raises(RuntimeError) as theirs:
        F.conv2d(maps(1, 32, 5, 5), **arguments)
    with pytest.raises(RuntimeError) as ours:
        ops.conv2d(maps(1, 32, 5, 5), **arguments)
    assert str(ours.value) == str(theirs.value)


def test_a_second_derivative_is_right():
    call, tensors = case(LAYERS["strided"])

    def penalty(x, weight, bias):
        (slope,) = torch.autograd.grad(call(x, weight, bias).square().mean(), x, create_graph=True)
        return slope.square().sum()

    assert_matches_reference(penalty, tensors)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")  # forward mode loads scripted rules
def test_batched_gradients_and_their_tangents_are_right():
    call, (x, weight, _) = case(LAYERS["strided"])
    out = call(x.requires_grad_(), weight)
    grads = torch.randn(2, *out.shape)
    slope = partial(torch.autograd.grad, out, x, retain_graph=True)
    expected = torch.stack([slope(grad)[0] for grad in grads])
    with forward_ad.dual_level():
        dual = torch.stack(forward_ad.unpack_dual(slope(forward_ad.make_dual(*grads))[0]))
    for actual in (slope(grads, is_grads_batched=True)[0], torch.vmap(slope)(grads)[0], dual):
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_the_layer_takes_what_torchs_does():
    layer, x = nn.Conv2d(32, 32, 3, padding=2), maps(2, 32, 4, 4)
    assert layer(input=torch.randn(2, 32, 1, 1)).is_contiguous()
    torch.testing.assert_close(ops.conv2d(x, layer.weight, layer.bias, np.int64(1), 2), layer(x))
    torch.testing.assert_close(torch.jit.script(layer)(x), layer(x))


def test_linear_runs_as_a_convolution(dtype):
    tensors = [torch.randn(shape).to(dtype) for shape in ((2, 19, 64), (96, 64), (96,))]
    assert kernels_in(lambda: linear(*tensors))
    assert_matches_reference(linear, tensors)


def test_registration_passes_opcheck():
    call, tensors = case(LAYERS["strided"])
    layers = torch.nn.Sequential(torch.nn.Conv2d(32, 32, 1), torch.nn.BatchNorm2d(32)).requires_grad_(False)
    calls = kernels_in(lambda: (run(call, tensors), folded(*layers, tensors[0], None, True)))
    assert len(calls) == 4
    for index, (op, arguments) in enumerate(calls):
        leaves = [a.detach().requires_grad_(index == 0) if isinstance(a, torch.Tensor) else a for a in arguments]
        torch.library.opcheck(op, tuple(leaves))


def test_compiled_graphs_hold_the_kernel_and_exported_ones_do_not():
    layer, x, graphs = nn.Conv2d(32, 32, 3, padding=1), maps(2, 32, 4, 4), []
    compiled = torch.compile(layer, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)
    assert torch.equal(compiled(x), layer(x))
    assert "conv2d_forward" in graphs[0]
    assert "fgvc_fast" not in str(torch.export.export(copy.deepcopy(layer), (x,)).graph)
