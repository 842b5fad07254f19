import pytest
import torch

from fgvc_fast import ops
from fgvc_fast.testing.comparison import assert_matches_reference, run

from .test_contract import RecordCalls, scattered

pytestmark = pytest.mark.skipif(
    torch.cpu.get_capabilities().get("amx_bf16", False), reason="torch's kernel runs on AMX"
)


def heads(*shape, dtype=torch.float32):
    """Queries, keys and values as one linear layer gives them."""
    batch, count, tokens, depth = shape
    return torch.randn(batch, tokens, 3, count, depth).to(dtype).permute(2, 0, 3, 1, 4).unbind(0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("shape", [(2, 3, 19, 12), (1, 2, 197, 64), (1, 1, 33, 7), (3, 1, 2, 80)], ids=str)
def test_matches_float64(shape, dtype, kernel_device, request):
    if "gpu" in request.node.name:
        pytest.skip("a GPU takes torch's kernel")
    assert_matches_reference(ops.self_attention, heads(*shape, dtype=dtype))


def test_large_scores_and_any_strides():
    q, k, v = heads(2, 2, 21, 8)
    q = 300 * q
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v)
    torch.testing.assert_close(ops.self_attention(q, k, v), expected, atol=1e-3, rtol=0)
    strided = run(ops.self_attention, [scattered(each) for each in (q, k, v)], scattered)
    torch.testing.assert_close(strided, run(ops.self_attention, (q, k, v)), atol=0, rtol=0)


def test_registration_passes_opcheck():
    with RecordCalls() as recorded:
        run(ops.self_attention, heads(2, 2, 9, 4))
    forward, backward = [(op, [t.detach() for t in args]) for op, args in recorded.calls if op.namespace == "fgvc_fast"]
    torch.library.opcheck(forward[0], tuple(each.requires_grad_() for each in forward[1]))
    torch.library.opcheck(backward[0], tuple(backward[1]))


def test_mismatched_shapes_are_quoted():
    q, k, v = heads(1, 2, 9, 4)
    with pytest.raises(ValueError, match=r"keys must have shape \[1, 2, 9, 4\], got \[1, 2, 8, 4\]"):
        ops.self_attention(q, k[:, :, 1:], v)
