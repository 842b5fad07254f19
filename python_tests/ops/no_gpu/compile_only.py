"""Compiles the Triton kernels that real calls would launch, for a GPU that is not there, and reports on the code.

Run as a script, because one process cannot both interpret and compile: compile_only.py ARCHITECTURE prints JSON.
"""

import json
import sys
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

from fgvc_fast import ops

sys.path.append(str(Path(__file__).parents[3]))  # last, as in conftest.py
from benchmarks.absent_gpu import compiling_for, tensor_bytes


def calls(batch):
    """(name, op, arguments, options) at the shapes, dtypes and layouts that the models use."""

    def maps(channels, side, layout, dtype=torch.bfloat16):
        return torch.empty(batch, channels, side, side, dtype=dtype, memory_format=layout)

    def gates(count, channels):
        width = channels // 16
        return [torch.empty(count, *shape) for shape in ((width, channels), (width,), (channels, width), (channels,))]

    labels = torch.zeros(batch, dtype=torch.int64)
    boxes = torch.zeros(batch, 6, 4, dtype=torch.int64)
    for tag, layout, dtype in (
        ("nhwc", torch.channels_last, torch.bfloat16),
        ("nchw", torch.contiguous_format, torch.float32),
    ):
        stage4, narrow = maps(2048, 14, layout, dtype), maps(512, 28, layout, dtype)
        yield f"osme/{tag}", ops.multi_excite, (stage4, *gates(2, 2048)), {"pool": "max"}
        yield f"cse/{tag}", ops.multi_excite, (maps(1024, 28, layout, dtype), *gates(2, 1024)), {"complementary": True}
        yield f"group_max/{tag}", ops.cross_channel_max_pool, (stage4, 200), {}
        yield f"mc_loss/{tag}", ops.mutual_channel_loss, (stage4, labels, 200), {"mask": torch.empty(2048)}
        yield f"baran/{tag}", ops.mutual_channel_loss, (narrow, labels, 200), {}
        yield f"bcnn/{tag}", ops.bilinear_pool, (narrow,), {}
        yield f"cal/{tag}", ops.bilinear_pool, (maps(32, 28, layout, dtype), maps(2048, 28, layout, dtype)), {}
        early, affine = maps(64, 112, layout, dtype), (torch.empty(64), torch.empty(64))
        yield f"norm/{tag}", ops.fused_batch_norm, (early, *affine), {"relu": True}
        block = (stage4, torch.empty(2048), torch.empty(2048), torch.empty_like(stage4))
        yield f"gated_norm/{tag}", ops.fused_batch_norm, block, {"relu": True, "gate": torch.sigmoid}
        yield f"crops/{tag}", ops.crop_regions, (maps(3, 448, layout, dtype), boxes, 224), {}
    for tag, dtype in (("bf16", torch.bfloat16), ("fp32", torch.float32)):
        yield f"npair/{tag}", ops.npair_loss, (torch.empty(batch, 2, 1024, dtype=dtype), labels), {}
        qkv = [torch.empty(batch, 786, 3, 12, 64, dtype=dtype).permute(2, 0, 3, 1, 4) for _ in range(11)]
        yield f"rollout/{tag}", ops.attention_rollout, ([t[0] for t in qkv], [t[1] for t in qkv]), {"rows": (0, 1)}
    pictures = torch.empty(batch * 600 * 600, 3, dtype=torch.uint8), torch.zeros(batch, 4, dtype=torch.int64), 448
    yield "squares/bf16", ops.crop_normalize, pictures, {"dtype": torch.bfloat16}
    yield "squares/fp32", ops.crop_normalize, pictures, {}
    yield "raw_squares/uint8", ops.crop_normalize, pictures, {"dtype": torch.uint8}
    widest = [torch.empty(batch, 3, 197, 128) for _ in range(22)]
    yield "rollout/widest", ops.attention_rollout, (widest[:11], widest[11:]), {}
    yield "wide_npair/bf16", ops.npair_loss, (torch.empty(16 * batch, 2, 1024).bfloat16(), labels.repeat(16)), {}
    yield "distances/fp32", ops.pairwise_distances, (torch.empty(128 * batch, 1024), torch.empty(96 * batch, 1024)), {}


def report(batch, launches):
    results = {}
    for name, op, arguments, options in calls(batch):
        inputs = [t.requires_grad_() for t in tree_leaves(arguments) if torch.is_tensor(t) and t.is_floating_point()]
        outputs = tree_leaves(op(*arguments, **options))
        results[name] = {"forward": launches.copy(), "least_bytes": tensor_bytes([inputs, outputs])}
        launches.clear()
        if outputs[0].requires_grad:
            torch.autograd.grad(outputs, inputs, [torch.empty_like(out) for out in outputs])
        results[name]["backward"] = launches.copy()
        launches.clear()
    return results


if __name__ == "__main__":
    with compiling_for(int(sys.argv[1])) as launches:
        print(json.dumps({batch: report(batch, launches) for batch in (8, 1, 13, 16)}))
