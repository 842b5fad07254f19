"""Every op on one device, against the reference on the CPU.

On a GPU, compiling the kernels takes nearly all of the time, so there are few calls and each reaches different code.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fgvc_fast.testing import cases
from fgvc_fast.testing.comparison import Difference, differences, run

SEED = 0


class Trial(NamedTuple):
    case: cases.Case
    dtype: torch.dtype
    channels_last: bool

    def outcome(self, device: torch.device) -> list[Difference]:
        """Of its outputs, then of its gradients. The caller's random state and TF32 setting stay as they were."""
        with torch.random.fork_rng(devices=[]), ExitStack() as stack:
            matmul = torch.backends.cuda.matmul
            stack.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
            matmul.fp32_precision = "ieee"  # NVIDIA's containers turn TF32 on
            torch.default_generator.manual_seed(SEED)
            arguments = self.case.arguments("cpu", self.dtype, self.channels_last)
            actual = run(self.case, tree_map_only(Tensor, lambda t: t.to(device), arguments))
            return differences(self.case, arguments, [result.cpu() for result in actual])


def trials(dtype: torch.dtype) -> Iterator[Trial]:
    """Each op as in training, in `dtype`, channels-last and in whole vectors; then in float32 at an odd shape."""
    maps, odd = (2, 128, 8, 8), (3, 19, 3, 7)
    for usual, awkward in (
        (cases.nms(2, 1614, 6, 0.25), cases.nms(2, 70, 5, 0.25)),
        (cases.rollout(2, (1, 2, 130, 64), rows=(0, 1), residual=0.5), cases.rollout(1, (2, 2, 19, 12))),
        (cases.bilinear(maps), cases.bilinear(odd, 5)),
        (cases.convolution(maps, 64, 3, padding=1), cases.convolution(odd, 5, 1)),
        (cases.squares(2, 32, dtype), cases.squares(4, 17)),
        (cases.crop((2, 3, 64, 64), 2, 32), cases.crop(odd, 2, 9)),
        (cases.group_max(maps, 12), cases.group_max(odd, 7)),
        (cases.batch_norm(maps, adds=True, gate=cases.smooth_gate, relu=True), cases.batch_norm(odd, relu=True)),
        (cases.excite(maps, 2, 16, complementary=True), cases.excite(odd, 2, 5, pool="max")),
        (cases.mutual_channel(maps, 12), cases.mutual_channel(odd, 7)),
        (cases.npair((10, 2, 128)), cases.npair((17, 2, 21))),
        (cases.distances("cosine", 128, 16), cases.distances("euclidean", 21, 9, 18)),
        (cases.attention((1, 2, 130, 64)), cases.attention((2, 2, 19, 12))),
    ):
        yield Trial(usual, dtype, channels_last=usual.op not in ("attention_rollout", "self_attention"))
        yield Trial(awkward, torch.float32, channels_last=False)
