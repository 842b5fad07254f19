"""Builds and calls emulated_nms.cpp."""

import subprocess
from pathlib import Path

import torch

SOURCE = Path(__file__).with_name("emulated_nms.cpp")
DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]


def build(folder, sanitizers):
    """Returns a stand-in for the GPU module's `anchor_nms_forward`."""
    program = folder / "emulated_nms"
    flags = ["-std=c++20", "-O1", "-pthread", "-ffp-contract=off", f"-fsanitize={sanitizers}", "-fno-sanitize-recover"]
    subprocess.run(["g++", *flags, "-I", SOURCE.parents[3], SOURCE, "-o", program], check=True)

    def anchor_nms_forward(scores, boxes, k, iou_threshold, picks):
        arguments, data = [*scores.shape, k, iou_threshold], b""
        for tensor in (scores, boxes):
            arguments += [DTYPES.index(tensor.dtype), tensor.nbytes]
            data += tensor.detach().flatten().view(torch.uint8).numpy().tobytes()
        output = subprocess.run([program, *map(str, arguments)], input=data, stdout=subprocess.PIPE, check=True).stdout
        picks.copy_(torch.frombuffer(bytearray(output), dtype=torch.int64).view_as(picks))

    return anchor_nms_forward
