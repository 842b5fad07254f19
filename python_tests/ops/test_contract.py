"""What every op promises, on every build of the kernels."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fgvc_fast import ops
from fgvc_fast.testing import cases
from fgvc_fast.testing.comparison import assert_matches_reference, is_float, run

from .cases import BASIC, FURTHER, NOT_DIFFERENTIABLE

DIFFERENTIABLE = [case for case in BASIC if case.op not in NOT_DIFFERENTIABLE]
MAP_OPS = ("multi_excite", "cross_channel_max_pool", "mutual_channel_loss", "bilinear_pool", "crop_regions")
MAP_OPS += ("fused_batch_norm",)


def in_layouts(all_cases):
    return [
        pytest.param(case, channels_last, id=f"{case}-{'channels_last' if channels_last else 'contiguous'}")
        for case in all_cases
        for channels_last in ((False, True) if case.op in MAP_OPS else (False,))
    ]


class RecordCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


def test_every_op_has_cases():
    assert {case.op for case in BASIC} == {case.op for case in FURTHER} == set(ops.describe_backends())


@pytest.mark.parametrize(("case", "channels_last"), in_layouts(BASIC + FURTHER))
def test_float32_matches_the_reference(case, channels_last, kernel_device):
    assert_matches_reference(case, case.arguments(kernel_device, channels_last=channels_last))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("case", "channels_last"), in_layouts(BASIC))
def test_low_precision_matches_the_reference(case, channels_last, dtype, kernel_device):
    assert_matches_reference(case, case.arguments(kernel_device, dtype, channels_last))


def scattered(tensor):
    """The same values with reversed axes, gaps between elements and an odd offset."""
    axes = list(reversed(range(tensor.ndim)))
    storage = tensor.new_zeros([*reversed(tensor.shape), 2])
    return storage[..., 1].permute(axes).copy_(tensor)


@pytest.mark.parametrize("case", BASIC, ids=str)
def test_any_strides_give_the_same_bits_and_inputs_stay_unchanged(case, device):
    arguments = case.arguments(device)
    strided = tree_map_only(torch.Tensor, scattered, arguments)
    torch.testing.assert_close(run(case, strided, scattered), run(case, arguments), rtol=0, atol=0)
    torch.testing.assert_close(strided, arguments, rtol=0, atol=0)


@pytest.mark.parametrize(("case", "channels_last"), in_layouts(DIFFERENTIABLE))
def test_a_broadcast_gradient(case, channels_last, device):
    arguments = case.arguments(device, channels_last=channels_last)
    broadcast = run(case, arguments, lambda grad: grad.new_ones(()).expand_as(grad))
    torch.testing.assert_close(broadcast, run(case, arguments, torch.ones_like), rtol=0, atol=0)


@pytest.mark.parametrize(("case", "channels_last"), in_layouts(BASIC))
def test_dense_inputs_are_not_copied_and_keep_their_layout(case, channels_last, device):
    arguments = case.arguments(device, channels_last=channels_last)
    with RecordCalls() as recorded:
        case(*arguments)
    passed, *_ = [args for op, args in recorded.calls if op.namespace == "fgvc_fast"]
    assert tree_leaves(passed)[0].data_ptr() == tree_leaves(arguments)[0].data_ptr()
    if case.op in MAP_OPS:
        x = arguments[0].requires_grad_()
        assert torch.autograd.grad(tree_leaves(case(*arguments))[0].sum(), x)[0].stride() == x.stride()


@pytest.mark.parametrize("case", [case for case in BASIC if case.op not in ("anchor_nms", "crop_normalize")], ids=str)
def test_nan_reaches_the_same_outputs_as_in_pytorch(case, kernel_device):
    arguments = case.arguments(kernel_device)
    first = tree_leaves(arguments)[0]
    first[(0, *(size // 3 for size in first.shape[1:]))] = torch.nan
    actual = case(*arguments)
    with ops.use_backend("reference"):
        expected = case(*arguments)
    assert tree_leaves(expected)[0].isnan().any()
    torch.testing.assert_close(actual, expected, equal_nan=True)


@pytest.mark.parametrize("case", BASIC, ids=str)
@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_autocast_changes_nothing(case, backend, device):
    arguments = case.arguments(device, torch.bfloat16)
    if case.op in ("multi_excite", "fused_batch_norm"):
        arguments = [each if each.ndim == 4 else each.float() for each in arguments]
    with ops.use_backend(backend):
        actual = run(torch.autocast(device, torch.bfloat16)(case.__call__), arguments)
        torch.testing.assert_close(actual, run(case, arguments), rtol=0, atol=0)


@pytest.mark.parametrize(("case", "channels_last"), in_layouts(BASIC))
def test_registration_passes_opcheck(case, channels_last, device):
    with RecordCalls() as recorded:
        run(case, case.arguments(device, channels_last=channels_last))
    calls = [(op, args) for op, args in recorded.calls if op.namespace == "fgvc_fast"]
    assert len(calls) >= (1 if case.op in NOT_DIFFERENTIABLE else 2)
    for op, args in calls:
        differentiable = op.name().endswith(("forward", "squeeze", "scale")) and case.op not in NOT_DIFFERENTIABLE
        args = tree_map_only(torch.Tensor, torch.Tensor.detach, args)
        if differentiable:
            args[0].requires_grad_()
        torch.library.opcheck(op, args)


@pytest.mark.parametrize("case", BASIC, ids=str)
@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_compiles_as_one_graph(case, backend, device):
    torch.compiler.reset()
    arguments = case.arguments(device, channels_last=True)
    op = getattr(ops, case.op)
    options = tree_map_only(torch.Tensor, lambda t: t.to(device), case.options)
    compiled = torch.compile(lambda *args: op(*args, **options), fullgraph=True, backend="aot_eager")
    with ops.use_backend(backend):
        torch.testing.assert_close(run(compiled, arguments), run(case, arguments))


@pytest.mark.parametrize("case", BASIC, ids=str)
@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_never_waits_for_the_device(case, backend):
    # Fake tensors raise on anything that needs a value, and on operands from two devices.
    arguments = case.arguments()
    with FakeTensorMode(allow_non_fake_inputs=True), ops.use_backend(backend):
        fakes = tree_map_only(torch.Tensor, lambda t: torch.empty_like(t, device="cuda"), arguments)
        assert all(out.is_cuda for out in tree_leaves(case(*fakes)))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("case", BASIC, ids=str)
def test_replays_in_a_cuda_graph(case):
    case = cases.Case(case.op, case.name, case.make, tree_map_only(torch.Tensor, torch.Tensor.cuda, case.options))
    arguments = case.arguments("cuda")
    case(*arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs = case(*arguments)
    first = tree_leaves(arguments)[0]
    first.copy_(first.roll(7))  # so a launch that ran at once, on another stream, would leave a stale result
    graph.replay()
    torch.testing.assert_close(outputs, case(*arguments), rtol=0, atol=0)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("case", BASIC, ids=str)
def test_runs_on_a_gpu_that_is_not_the_current_one(case):
    assert_matches_reference(case, case.arguments("cuda:1"))
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("case", DIFFERENTIABLE, ids=str)
def test_a_second_derivative_raises(case):
    x, *rest = case.arguments()
    (grad,) = torch.autograd.grad(tree_leaves(case(x.requires_grad_(), *rest))[0].square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        grad.sum().backward()


@pytest.mark.parametrize("case", DIFFERENTIABLE, ids=str)
def test_skipping_the_dispatcher_changes_no_bit(case, device):
    arguments = case.arguments(device)
    with RecordCalls():
        dispatched = run(case, arguments)
    torch.testing.assert_close(run(case, arguments), dispatched, rtol=0, atol=0)


@pytest.mark.parametrize("case", DIFFERENTIABLE, ids=str)
def test_tensors_whose_memory_is_not_their_value(case):
    x, *rest = case.arguments()
    torch.testing.assert_close(case(torch._neg_view(-x), *rest), case(x, *rest), rtol=0, atol=0)
    tree_leaves(case(x.requires_grad_(), *rest))[0].sgn().sum().backward()  # passes back zeros that have no memory
    assert not x.grad.any()


class PassNoGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: None)


@pytest.mark.parametrize("case", DIFFERENTIABLE, ids=str)
def test_an_undefined_gradient_stays_undefined(case):
    x, *rest = case.arguments()
    PassNoGradient.apply(tree_leaves(case(x.requires_grad_(), *rest))[0]).sum().backward()
    assert x.grad is None


@pytest.mark.parametrize("case", DIFFERENTIABLE, ids=str)
def test_function_transforms_and_forward_mode_agree_with_autograd(case):
    x, *rest = case.arguments()

    def scalar(x):
        return tree_leaves(case(x, *rest))[0].sin().sum()

    grad, tangent = torch.autograd.grad(scalar(x.requires_grad_()), x)[0], torch.randn_like(x)
    torch.testing.assert_close(torch.func.grad(scalar)(x.detach()), grad, rtol=1e-3, atol=1e-3)
    with forward_ad.dual_level():
        slope = forward_ad.unpack_dual(scalar(forward_ad.make_dual(x.detach(), tangent))).tangent
    torch.testing.assert_close(slope, (grad * tangent).sum(), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("case", "channels_last"), in_layouts(DIFFERENTIABLE))
def test_hooks_may_change_the_strides_and_dtypes_of_saved_tensors(case, channels_last, device):
    arguments = case.arguments(device, torch.bfloat16, channels_last)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: scattered(saved.double())):
        actual = run(case, arguments)
    torch.testing.assert_close(actual, run(case, arguments), rtol=0, atol=0)


# Like torch's own `sqrt` and `relu`, these may need their result for the backward pass.
KEEP_THEIR_RESULT = [case for case in DIFFERENTIABLE if case.op == "bilinear_pool" or "relu" in case.options]


@pytest.mark.parametrize("case", [case for case in KEEP_THEIR_RESULT if case.options != {"relu": True}], ids=str)
def test_changing_a_result_that_the_gradient_needs_raises(case):
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        run(lambda *args: case(*args).mul_(2), case.arguments())


@pytest.mark.parametrize(("case", "channels_last"), in_layouts(c for c in DIFFERENTIABLE if c not in KEEP_THEIR_RESULT))
def test_results_can_be_changed_in_place(case, channels_last):
    arguments = case.arguments(channels_last=channels_last)
    assert_matches_reference(lambda *args: tree_leaves(case(*args))[0].mul_(2), arguments)


@pytest.mark.parametrize("case", BASIC, ids=str)
def test_an_empty_batch(case):
    arguments = case.arguments()
    batched = 2 if case.op in ("mutual_channel_loss", "npair_loss", "crop_regions", "attention_rollout") else 1
    batched += case.op == "bilinear_pool"
    empty = (*tree_map_only(torch.Tensor, lambda t: t[:0], arguments[:batched]), *arguments[batched:])
    if case.op == "fused_batch_norm":
        empty = [each[:0] if each.ndim == 4 else each for each in arguments]
    if case.op == "crop_normalize":
        empty = (arguments[0], arguments[1][:0], arguments[2])
    for out, usual in zip(tree_leaves(case(*empty)), tree_leaves(case(*arguments)), strict=True):
        assert out.isnan() if usual.ndim == 0 else out.shape == (0, *usual.shape[1:])


@pytest.mark.parametrize("case", BASIC, ids=str)
def test_a_wrong_rank_dtype_or_device_is_quoted(case):
    arguments = case.arguments()
    leaves = [leaf for leaf in tree_leaves(arguments) if torch.is_tensor(leaf)]
    for leaf in leaves:
        faults = [(leaf[None], r"got \[1, "), (leaf.to(torch.complex64), "got torch.complex64")]
        if len(leaves) > 1:
            faults.append((leaf.to("meta"), "meta"))
        for bad, message in faults:
            with pytest.raises((ValueError, TypeError), match=message):
                case(*tree_map_only(torch.Tensor, lambda t: bad if t is leaf else t, arguments))  # noqa: B023


# Large enough for threads and for the papers' tile counts; too slow for the interpreter.
LARGE = [
    cases.excite((5, 1024, 14, 14), 2, 64, complementary=True),
    cases.excite((3, 2048, 7, 7), 2, 128, pool="max"),
    cases.group_max((3, 2048, 14, 14), 200),
    cases.mutual_channel((3, 512, 28, 28), 196),
    cases.bilinear((3, 512, 14, 14)),
    cases.bilinear((1, 32, 28, 28), 2048),
    cases.nms(16, 9000, 6, 0.25),
    cases.distances("cosine", 1024, 300, 500),
    cases.npair((128, 2, 1024)),
    cases.crop((3, 3, 224, 200), 6, 112),
    cases.squares(5, 224),
    cases.batch_norm((3, 64, 56, 56), adds=True, gate=cases.smooth_gate),
    cases.rollout(3, (1, 3, 197, 64)),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("case", "channels_last"), in_layouts(LARGE))
def test_large_inputs_match_and_do_not_depend_on_the_thread_count(case, channels_last, dtype, device):
    arguments = case.arguments(device, dtype, channels_last)
    actual, threads = run(case, arguments), torch.get_num_threads()
    assert_matches_reference(case, arguments, actual)
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            assert all(map(torch.equal, run(case, arguments), actual))
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_outputs_that_bypass_the_cache_equal_those_of_small_calls(dtype, kernel_device, request):
    if "simulated" in request.node.name:
        pytest.skip("too large to interpret")
    case = cases.excite((2, 16, 31, 33), 2, 2)
    x, *weights = case.arguments(kernel_device, dtype)
    for layout in (torch.contiguous_format, torch.channels_last):
        whole = case(x.repeat(260, 1, 1, 1).contiguous(memory_format=layout), *weights)  # over 32 MiB
        assert (whole.unflatten(0, (260, 2)) == case(x.contiguous(memory_format=layout), *weights)).all()


def test_float64_is_differentiated_twice_by_the_reference():
    case = cases.excite((1, 3, 2, 2), 2, 2, complementary=True)
    arguments = [each.requires_grad_() for each in case.arguments(dtype=torch.float64) if is_float(each)]
    assert torch.autograd.gradgradcheck(case, arguments)
