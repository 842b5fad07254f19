import pytest
import torch

from fgvc_fast import ops
from fgvc_fast.ops.max_pool import max_pool
from fgvc_fast.testing.comparison import run

from .test_contract import RecordCalls, scattered


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("shape", [(2, 64, 40, 36), (3, 19, 7, 5), (1, 2, 1, 2)], ids=str)
def test_matches_torch_with_ties_infinities_and_nan(shape, dtype, kernel_device, request):
    if "gpu" in request.node.name:
        pytest.skip("a GPU takes torch's kernel")
    values = torch.tensor([-torch.inf] * 12 + [-1, 0, 0, 1, 2] * 4 + [torch.inf, torch.nan])
    x = values[torch.randint(len(values), shape)].to(dtype, memory_format=torch.channels_last)
    with ops.use_backend("reference"):
        expected = [each.to(dtype) for each in run(max_pool, [x.double().contiguous()])]
    torch.testing.assert_close(run(max_pool, [x], scattered), expected, atol=0, rtol=0, equal_nan=True)


def test_registration_passes_opcheck():
    with RecordCalls() as recorded:
        run(max_pool, [torch.randn(2, 4, 5, 6).contiguous(memory_format=torch.channels_last)])
    (forward, (x,)), (backward, arguments) = [call for call in recorded.calls if call[0].namespace == "fgvc_fast"]
    torch.library.opcheck(forward, (x.detach().requires_grad_(),))
    torch.library.opcheck(backward, tuple(arguments))
