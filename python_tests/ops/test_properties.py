"""Random shapes, dtypes and layouts on every build of the kernels."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fgvc_fast.testing import cases
from fgvc_fast.testing.comparison import assert_matches_reference

sizes = st.integers
metrics = st.sampled_from(["euclidean", "cosine", "dot"])
maps = st.tuples(sizes(1, 3), sizes(2, 70), sizes(2, 9), sizes(2, 9))


def with_groups(build):
    return maps.flatmap(lambda shape: st.builds(build, st.just(shape), sizes(1, shape[1])))


any_case = st.one_of(
    st.builds(
        cases.excite,
        maps,
        sizes(1, 3),
        sizes(1, 20),
        complementary=st.booleans(),
        pool=st.sampled_from([None, "avg", "max"]),
    ),
    with_groups(cases.group_max),
    with_groups(cases.mutual_channel),
    # With a handful of outputs, the gradient through their normalisation is all cancellation.
    st.builds(cases.bilinear, maps.filter(lambda shape: shape[1] >= 8), st.none() | sizes(2, 70)),
    st.builds(cases.nms, sizes(1, 3), sizes(1, 100), sizes(1, 12), st.sampled_from([0.0, 0.25, 0.5, 1.0])),
    st.builds(cases.distances, metrics, sizes(4, 70), sizes(4, 70)),
    st.builds(cases.distances, metrics, sizes(4, 70), sizes(1, 70), sizes(1, 70)),
    st.builds(
        cases.npair, st.tuples(sizes(4, 20), sizes(1, 3), sizes(4, 40)), metric=metrics, include_self=st.booleans()
    ),
    st.builds(cases.crop, st.tuples(sizes(1, 2), sizes(1, 4), sizes(2, 60), sizes(2, 60)), sizes(1, 3), sizes(1, 40)),
    st.builds(cases.rollout, sizes(1, 3), st.tuples(sizes(1, 2), sizes(1, 2), sizes(1, 70), sizes(1, 20))),
)


def test_random_calls_match_the_reference(kernel_device, request):
    @settings(max_examples=10 if "gpu" in request.node.name else 150)
    @given(any_case, st.sampled_from([torch.float32, torch.bfloat16, torch.float16]), st.booleans())
    def check(case, dtype, channels_last):
        torch.manual_seed(0)
        assert_matches_reference(case, case.arguments(kernel_device, dtype, channels_last))

    check()
