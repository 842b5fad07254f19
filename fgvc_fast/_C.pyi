"""The extension, csrc/module.cpp. It also has each kernel of kernels/cpu/kernels.h, which ops look up by name."""

from torch import Tensor

has_openmp: bool
cuda_version: str  # empty in a build without nvcc, which lacks the two `cuda_` names below
cuda_shared_anchors: int

def instruction_set() -> str: ...
def instruction_sets() -> list[str]: ...
def set_instruction_set(name: str) -> None: ...
def cuda_anchor_nms(
    device: int,
    stream: int,
    scores: Tensor,
    boxes: Tensor,
    k: int,
    iou_threshold: float,
    workspace: Tensor | None,
    picks: Tensor,
    /,
) -> None: ...
