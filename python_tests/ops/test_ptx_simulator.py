"""The simulator behind FGVC_FAST_TEST_PTX notices the faults that it is there for."""

import pytest
import torch

from .no_gpu.ptx.machine import run

# Each thread loads a float, negates it from thread 7 on, swaps it with its neighbour's, and stores it.
COPY = """.entry copy()
{
    ld.param.b64 %rd1, [copy_param_0];
    ld.param.b64 %rd2, [copy_param_1];
    mad.wide.u32 %rd3, %tid.x, 4, %rd1;
    ld.global.b32 { %r1 }, [ %rd3 + OFFSET ];
    setp.lt.u32 %p1, %tid.x, 7;
    @%p1 bra $joined;
    neg.f32 %r1, %r1;
$joined:
    shfl.sync.bfly.b32 %r2, %r1, 1, 31, -1;
    mad.wide.u32 %rd4, %tid.x, STEP, %rd2;
    st.global.b32 [ %rd4 + 0 ], { %r2 };
    ret;
}"""


def copy(source, target, offset=0, step=4):
    code = COPY.replace("OFFSET", str(offset)).replace("STEP", str(step))
    run(code, (1, 1, 1), 64, 0, [source.data_ptr(), target.data_ptr()], [source, target])


def test_threads_branch_join_and_shuffle():
    source, target = torch.arange(64.0), torch.empty(64)
    copy(source, target)
    assert torch.equal(target, torch.where(source < 7, source, -source).view(-1, 2).flip(1).flatten())


@pytest.mark.parametrize(
    ("in_place", "options", "message"),
    [
        (False, {"offset": 8}, "out of bounds"),
        (False, {"offset": 2}, "misaligned"),
        (False, {"step": 0}, "race"),
        (True, {"offset": 4}, "race"),
    ],
)
def test_a_bad_access_is_refused(in_place, options, message):
    source = torch.zeros(65)
    with pytest.raises((IndexError, RuntimeError), match=message):
        copy(source, source if in_place else torch.empty(64), **options)
