"""What an expert would write in PyTorch: vectorised, in the input's dtype, and reformulated where that saves work.

They are apart from the ops' references, which widen to float32 and guard corner cases at some cost in speed.
Where two forms are plausible, both are timed and the faster counts.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

Maximum = Callable[[Tensor, int], Tensor]
# The first keeps indices for the backward pass; the second compares against the input again.
MAXIMA: dict[str, Maximum] = {"max": lambda x, axis: x.max(axis).values, "amax": torch.amax}


def multi_excite(
    x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor, complementary: bool, pool: str | None, maximum: Maximum
) -> Tensor:
    mean = x.mean((2, 3))
    if complementary:
        left, effects = torch.ones_like(mean), []
        for a, b, c, d in zip(w1, b1, w2, b2, strict=True):
            sigmoid = F.linear(F.linear(left * mean, a, b).relu(), c, d).sigmoid()
            effects.append(left * sigmoid)
            left = left * (1 - sigmoid)
        gates = torch.stack(effects)
    else:
        hidden = F.linear(mean, w1.flatten(0, 1), b1.flatten()).relu().unflatten(1, b1.shape).transpose(0, 1)
        gates = torch.baddbmm(b2[:, None], hidden, w2.mT).sigmoid()  # [P, B, C]
    if pool is None:
        return (x * gates[..., None, None]).transpose(0, 1)
    return (gates * (mean if pool == "avg" else maximum(x.flatten(2), 2))).transpose(0, 1)


def cross_channel_max_pool(x: Tensor, groups: int, maximum: Maximum) -> Tensor:
    size, larger = x.shape[1] // groups, x.shape[1] % groups
    if not larger:
        return maximum(x.unflatten(1, (groups, size)), 2)
    first, last = x.split([(groups - larger) * size, larger * (size + 1)], 1)
    return torch.cat([maximum(first.unflatten(1, (-1, size)), 2), maximum(last.unflatten(1, (-1, size + 1)), 2)], 1)


def mutual_channel_loss(
    x: Tensor, target: Tensor, mask: Tensor, sizes: Tensor, maximum: Maximum
) -> tuple[Tensor, Tensor]:
    x = x.flatten(2)
    logits = cross_channel_max_pool(x * mask[:, None].to(x.dtype), len(sizes), maximum).mean(2)
    coverage = cross_channel_max_pool(x.softmax(2), len(sizes), maximum).sum(2)
    return F.cross_entropy(logits.float(), target), (1 - coverage / sizes).mean()


def bilinear_pool(x: Tensor, y: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    left, right = x.flatten(2), (x if y is None else y).flatten(2)
    gram = (left @ right.mT).flatten(1) / left.shape[2]
    return F.normalize(gram.sign() * (gram.abs() + eps).sqrt())


class OneProductBackward(torch.autograd.Function):
    """`bilinear_pool` of one input, whose gradient is (dG + dGᵀ)·X where autograd takes two products."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        maps = x.flatten(2)
        gram = maps @ maps.mT / maps.shape[2]
        squares = (gram.abs() + 1e-5) * (gram != 0)
        squared_norm = squares.sum((1, 2), keepdim=True)
        out = gram.sign() * (squares / squared_norm).sqrt()
        ctx.save_for_backward(x, out, squared_norm)
        return out.flatten(1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        x, out, squared_norm = ctx.saved_tensors
        maps, grad = x.flatten(2), grad.view_as(out)
        tangent = grad + grad.mT - out * (2 * (grad * out).sum((1, 2), keepdim=True))
        factor = torch.where(out == 0, 0, tangent / (out.abs() * (2 * maps.shape[2] * squared_norm)))
        return (factor @ maps if x.is_contiguous() else (maps.mT @ factor).mT).unflatten(2, x.shape[2:])


def anchor_nms(scores: Tensor, boxes: Tensor, k: int, threshold: float) -> Tensor:
    x0, y0, x1, y1 = boxes.T.contiguous()
    areas = (x1 - x0) * (y1 - y0)
    picks = [scores.argmax(1, keepdim=True)]
    for _ in range(k - 1):
        pick = picks[-1]
        width = (torch.minimum(x1[pick], x1) - torch.maximum(x0[pick], x0)).relu()
        overlap = width * (torch.minimum(y1[pick], y1) - torch.maximum(y0[pick], y0)).relu()
        scores = scores.masked_fill(overlap >= threshold * (areas[pick] + areas - overlap), -torch.inf)
        picks.append(scores.argmax(1, keepdim=True))
    return torch.cat(picks, 1)


def nms_by_table(scores: Tensor, overlaps: Tensor, k: int) -> Tensor:
    """With fixed anchors, which of them suppress which can be worked out beforehand, and is not timed."""
    picks = [scores.argmax(1)]
    for _ in range(k - 1):
        scores = scores.masked_fill(overlaps[picks[-1]], -torch.inf)
        picks.append(scores.argmax(1))
    return torch.stack(picks, 1)


def pairwise_distances(x: Tensor, y: Tensor, metric: str) -> Tensor:
    if metric == "euclidean":
        return torch.addmm(x.square().sum(1, keepdim=True) + y.square().sum(1), x, y.T, alpha=-2).relu().float()
    return (1 - F.normalize(x) @ F.normalize(y).T if metric == "cosine" else -x @ y.T).float()


def npair_loss(features: Tensor, labels: Tensor) -> Tensor:
    unit = F.normalize(features.flatten(0, 1))
    similarity = (unit @ unit.T).float()
    index = torch.arange(len(unit), device=unit.device)
    label, branch = labels.repeat_interleave(features.shape[1]), index % features.shape[1]
    same_class, same_branch = label[:, None] == label, branch[:, None] == branch
    near, far = same_class & same_branch, ~(same_class | same_branch)
    # Cosines are bounded, so one exponential serves both sums with no shift.
    powers = similarity.exp()
    negatives = torch.where(near, (powers * ~near).sum(1, keepdim=True), (powers * far).sum(1, keepdim=True))
    return ((negatives / powers).log1p() * (~far & (index[:, None] != index))).sum() / len(unit)


def _samples(boxes: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Each crop's sample columns and rows, in pixels: [B, M, size]."""
    steps = torch.linspace(0, 1, size, device=boxes.device)
    x0, y0, x1, y1 = boxes[..., None].unbind(2)
    return x0 + steps * (x1 - x0 - 1), y0 + steps * (y1 - y0 - 1)


def crop_by_grid(images: Tensor, boxes: Tensor, size: int) -> Tensor:
    x, y = _samples(boxes, size)
    x, y = x * (2 / (images.shape[3] - 1)) - 1, y * (2 / (images.shape[2] - 1)) - 1
    grid = torch.stack(torch.broadcast_tensors(x[:, :, None], y[..., None]), -1).flatten(1, 2)
    # The grid must have the images' dtype, and 16 bits cannot hold it.
    crops = F.grid_sample(images.float(), grid, align_corners=True).to(images.dtype)
    return crops.unflatten(2, (-1, size)).transpose(1, 2)


def crop_by_products(images: Tensor, boxes: Tensor, size: int) -> Tensor:
    columns, rows = (
        (1 - (samples[..., None] - torch.arange(length, device=boxes.device)).abs()).relu().to(images.dtype)
        for samples, length in zip(_samples(boxes, size), (images.shape[3], images.shape[2]), strict=True)
    )
    return torch.einsum("bmicw,bmjw->bmcij", torch.einsum("bmih,bchw->bmicw", rows, images), columns)


def _attention(query: Tensor, key: Tensor) -> Tensor:
    return (query * key.shape[3] ** -0.5 @ key.mT).softmax(3)


def rollout_by_matrices(queries: list[Tensor], keys: list[Tensor]) -> Tensor:
    chain = _attention(queries[0], keys[0])
    for query, key in zip(queries[1:], keys[1:], strict=True):
        chain = _attention(query, key) @ chain
    return chain[:, :, 0].float()


def rollout_by_row(queries: list[Tensor], keys: list[Tensor]) -> Tensor:
    row = _attention(queries[-1][:, :, :1], keys[-1])
    for layer in range(len(queries) - 2, -1, -1):
        row = row @ _attention(queries[layer], keys[layer])
    return row[:, :, 0].float()
