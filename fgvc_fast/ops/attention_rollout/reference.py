from collections.abc import Sequence

import torch
from torch import Tensor

from fgvc_fast.ops._precision import widen, without_autocast


def attention_rollout(
    queries: Sequence[Tensor], keys: Sequence[Tensor], *, rows: Sequence[int] = (0,), residual: float = 0.0
) -> Tensor:
    def attention(query: Tensor, key: Tensor) -> Tensor:
        return (widen(query) @ widen(key).mT * key.shape[3] ** -0.5).softmax(3)

    tokens = torch.arange(queries[0].shape[2], device=queries[0].device)
    with without_autocast(tokens):
        last = attention(torch.stack([queries[-1][:, :, row] for row in rows], 2), keys[-1])  # [B, heads, rows, T]
        identity = torch.stack([tokens == row for row in rows]).to(last.dtype)
        vector = ((1 - residual) * last + residual * identity).mean(2, keepdim=True)
        for layer in range(len(queries) - 2, -1, -1):
            vector = (1 - residual) * (vector @ attention(queries[layer], keys[layer])) + residual * vector
    return vector[:, :, 0].detach()
