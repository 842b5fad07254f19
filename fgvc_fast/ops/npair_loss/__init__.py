"""The N-pair loss with MAMC's three constraints."""

from typing import Any

from torch import Tensor

from fgvc_fast.ops._backend import takes_reference
from fgvc_fast.ops._checks import INTEGERS, check_choice, check_count, check_tensor
from fgvc_fast.ops._registration import Context, differentiate, empty_float, fused_op, save_tensors, saved_tensors
from fgvc_fast.ops.npair_loss import reference
from fgvc_fast.ops.pairwise_distances import METRICS, Metric, pairwise_distances_backward

MAX_FEATURES = 16384  # a GPU program holds all of an anchor's distances


def npair_loss(features: Tensor, labels: Tensor, *, metric: Metric = "cosine", include_self: bool = False) -> Tensor:
    """The multi-attention multi-class constraint (Sun et al., 2018); with P=1, the plain N-pair loss.

    With s minus the `pairwise_distances`, each of the B·P features is an anchor that adds
    log(1 + Σₙ exp(sₙ − sₚ)) for each of its positives p, over these negatives n:

    - same branch and class, against every feature of another branch or class;
    - same branch but another class, against those of another branch and class;
    - another branch but the same class, against those too.

    An empty set adds 0. The sum is divided by B·P.

    Args:
        features: [B, P, D]: P attention branches per image.
        labels: [B] integers, compared only for equality.
        metric: as in `pairwise_distances`.
        include_self: count the anchor as its own positive, as Hawkeye does.

    Returns:
        A float32 scalar.
    """
    check_tensor("features", features, ("B", "P", "D"))
    batch, branches, _ = features.shape
    check_tensor("labels", labels, (batch,), INTEGERS, beside=features)
    check_choice("metric", metric, METRICS)
    check_count("the number of features, B·P,", batch * branches, 0, MAX_FEATURES)
    if takes_reference("npair_loss", features):
        return reference.npair_loss(features, labels, metric=metric, include_self=include_self)
    return npair_loss_forward(features.contiguous(), labels.long().contiguous(), metric, include_self)[0]


@fused_op()
def npair_loss_forward(
    features: Tensor, labels: Tensor, metric: str, include_self: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    count = features.shape[0] * features.shape[1]
    grad_distances, distances = empty_float(features, count, count), empty_float(features, count, count)
    return empty_float(features), grad_distances, distances, empty_float(features, count)


def _save(ctx: Context, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.metric = inputs[2]
    save_tensors(ctx, inputs[0], *output[1:])


def _backward(ctx: Context, grad: Tensor) -> tuple[Tensor, None, None, None]:
    features, grad_distances, distances, squared_norms = saved_tensors(ctx)
    arguments = (grad_distances, grad, features, None, distances, squared_norms, ctx.metric, True, False)
    return pairwise_distances_backward(*arguments)[0], None, None, None


differentiate(npair_loss_forward, _save, _backward)
