"""A timm vision transformer whose last block sees only the patches that attention rollout selects."""

import math
from typing import Any, cast

import torch
import torch.nn.functional as F
from timm.layers import Attention, Mlp, PatchEmbed
from timm.models.deit import VisionTransformerDistilled
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn

from fgvc_fast import ops
from fgvc_fast.models.backbones import BackboneSpec
from fgvc_fast.models.evidence import Evidence, spread_patches
from fgvc_fast.nn import PatchSelection
from fgvc_fast.nn.conv_norm import is_plain
from fgvc_fast.ops.conv2d import linear


def _is_plain_vit(vit: nn.Module) -> bool:
    return (
        type(vit) in (VisionTransformer, VisionTransformerDistilled)
        and isinstance(vit, VisionTransformer)
        and type(vit.patch_embed) is PatchEmbed
        and vit.global_pool == "token"
        and vit.pos_embed is not None
        and len(vit.blocks) > 1
        and all(type(block) is Block and type(block.attn) is Attention for block in vit.blocks)
        and all(getattr(block.attn, "gate", None) is None for block in vit.blocks)
    )


def _attend(queries: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The mixed values, and what the rollout needs in place of the attention map."""
    return ops.self_attention(queries, keys, values), queries.detach(), keys.detach()


def _project(layer: Any, tokens: Tensor) -> Tensor:
    return linear(tokens, layer.weight, layer.bias) if is_plain(layer, nn.Linear) else layer(tokens)


def _run_mlp(mlp: Any, tokens: Tensor) -> Tensor:
    if not is_plain(mlp, Mlp):
        return mlp(tokens)
    return mlp.drop2(_project(mlp.fc2, mlp.norm(mlp.drop1(mlp.act(_project(mlp.fc1, tokens))))))


def _run_block(block: Block, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """timm's block, also returning its queries and keys [B, heads, T, d]."""
    attn = cast(Attention, block.attn)
    q, k, v = _project(attn.qkv, block.norm1(x)).unflatten(2, (3, attn.num_heads, -1)).permute(2, 0, 3, 1, 4).unbind(0)
    mixed, q, k = _attend(attn.q_norm(q), attn.k_norm(k), v)
    mixed = mixed.transpose(1, 2).flatten(2)
    x = x + block.drop_path1(block.ls1(attn.proj_drop(_project(attn.proj, attn.norm(mixed)))))
    return x + block.drop_path2(block.ls2(_run_mlp(block.mlp, block.norm2(x)))), q, k


class SelectiveTransformer(nn.Module):
    """Images to the final class token, and with `distilled` the distillation token: [B, 1 or 2, width].

    Args:
        spec: A ViT or DeiT with a class token.
        distilled: Read a distillation token too. Weights that have none get a copy of the class token.
        select: Give the last block each head's best patch instead of all patches.
        residual: The identity's share of each layer in the rollout.
        stride: The step between patches, as a share of their size. Below 1 they overlap.
        bicubic: Resize position embeddings as DeiT does, not bilinearly as TransFG does.
        dropout: Rate after the embedding and after each projection.
        drop_path: Rate at which the last block's branches are skipped; earlier blocks get less.
    """

    def __init__(
        self,
        spec: BackboneSpec,
        *,
        distilled: bool,
        select: bool,
        residual: float,
        stride: float = 1.0,
        bicubic: bool,
        dropout: float = 0.0,
        drop_path: float = 0.0,
    ) -> None:
        super().__init__()
        vit = spec.create(proj_drop_rate=dropout or None, drop_path_rate=drop_path or None)
        if not _is_plain_vit(vit):
            raise spec.unsuitable("it needs a plain ViT or DeiT with a class token")
        self.width: int = vit.embed_dim
        self.outputs = 2 if distilled else 1
        self.residual = residual
        self.bicubic = bicubic
        self.patch_size: int = vit.patch_embed.patch_size[0]
        self.stride = max(round(self.patch_size * stride), 1)
        self.patch_embed, self.patch_norm = vit.patch_embed.proj, vit.patch_embed.norm
        self.patch_embed.stride = (self.stride, self.stride)
        self.dropout = nn.Dropout(dropout)
        self.norm_pre, self.blocks, self.norm = vit.norm_pre, vit.blocks, vit.norm

        # A prefix token is only ever used with its position added, so the two are stored as one.
        tokens = [getattr(vit, name, None) for name in ("cls_token", "dist_token", "reg_token")]
        prefix = torch.cat([token for token in tokens if token is not None], 1).detach()
        positions = vit.pos_embed.detach()
        if not vit.no_embed_class:
            prefix, positions = prefix + positions[:, : prefix.shape[1]], positions[:, prefix.shape[1] :]
        if distilled and tokens[1] is None:
            prefix = torch.cat([prefix[:, :1], prefix], 1)
        self.prefix = nn.Parameter(prefix)
        side = math.isqrt(positions.shape[1])
        grid = (spec.image_size - self.patch_size) // self.stride + 1
        self.positions = nn.Parameter(self._resize(positions.mT.unflatten(2, (side, side)), (grid, grid)).contiguous())
        rows = range(self.outputs)
        self.selection = PatchSelection(prefix.shape[1], rows=rows, residual=residual) if select else None

    def _resize(self, positions: Tensor, grid: tuple[int, ...]) -> Tensor:
        if positions.shape[2:] == grid:
            return positions
        mode = "bicubic" if self.bicubic else "bilinear"
        return F.interpolate(positions, grid, mode=mode, align_corners=not self.bicubic)

    def _encode(self, images: Tensor) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """The tokens before the last block, and the earlier blocks' queries and keys."""
        patches = self.patch_embed(images)
        positions = self._resize(self.positions, patches.shape[2:])
        patches = self.patch_norm(patches.flatten(2).mT) + positions.flatten(2).mT
        x = self.norm_pre(self.dropout(torch.cat([self.prefix.expand(images.shape[0], -1, -1), patches], 1)))
        queries, keys = [], []
        for block in list(self.blocks)[:-1]:
            x, q, k = _run_block(block, x)
            queries.append(q)
            keys.append(k)
        return x, queries, keys

    def forward(self, images: Tensor) -> Tensor:
        x, queries, keys = self._encode(images)
        if self.selection is not None:
            count = self.prefix.shape[1]
            selected = self.selection(queries, keys)[..., None] + count
            # Not `take_along_dim`, which fixes the batch size of an exported model.
            x = torch.cat([x[:, :count], x.gather(1, selected.expand(-1, -1, self.width))], 1)
        return self.norm(self.blocks[-1](x)[:, : self.outputs])

    def _patch_boxes(self, images: Tensor) -> Tensor:
        """[rows, columns, 4]."""
        axes = [
            torch.arange(0, side - self.patch_size + 1, self.stride, device=images.device) for side in images.shape[2:]
        ]
        y, x = torch.meshgrid(axes, indexing="ij")
        return torch.stack([x, y, x + self.patch_size, y + self.patch_size], 2)

    def regions(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The boxes [B, M, 4] of the patches that the last block sees, and those of all patches [N, 4]."""
        boxes = self._patch_boxes(images).flatten(0, 1)
        if self.selection is None:
            return boxes.expand(len(images), -1, -1), boxes
        return boxes[self.selection(*self._encode(images)[1:])], boxes

    def evidence(self, images: Tensor) -> Evidence:
        """The heads' mean rollout up to the last block, and the patches selected for that block."""
        _, queries, keys = self._encode(images)
        boxes = self._patch_boxes(images)
        rollout = ops.attention_rollout(queries, keys, rows=tuple(range(self.outputs)), residual=self.residual)
        patches = rollout[..., self.prefix.shape[1] :].mean(1).unflatten(1, boxes.shape[:2])
        maps = {"rollout": spread_patches(patches, self.patch_size, self.stride, images)}
        if self.selection is None:
            return Evidence(maps)
        return Evidence(maps, {"selected patches": boxes.flatten(0, 1)[self.selection(queries, keys)]})
