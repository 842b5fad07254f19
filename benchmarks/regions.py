"""How often the regions that a model chooses fall on the bird, on CUB's test images.

    python -m benchmarks.regions path/to/CUB_200_2011 runs/bpr_rpn-1/model.safetensors MORE_MODELS...

Two measures: the region's centre lies in the bird's box, and the region holds a visible annotated part. Two
baselines: any candidate region, drawn uniformly; and the regions chosen for the other images, which share any liking
for the centre.
"""

import json
from pathlib import Path
from typing import Any

import jsonargparse
import numpy as np
import torch
from torch import Tensor

import fgvc_fast
from benchmarks.cub20 import cub_root
from fgvc_fast.data import Preprocessing, read_dataset, read_image
from fgvc_fast.data.cub import read_list


def to_crop(points: Tensor, size: tuple[int, int], resized: tuple[int, int], preprocessing: Preprocessing) -> Tensor:
    """Move points [N, 2] from the photograph's pixels to those of the model's central crop."""
    offset = ((torch.tensor(resized) - preprocessing.image_size) / 2).round()
    return points * torch.tensor(resized) / torch.tensor(size) - offset


def hit_rates(boxes: Tensor, bird: Tensor, parts: Tensor) -> Tensor:
    """The share of boxes [M, 4] centred in `bird` [2, 2], and the share that hold one of `parts` [P, 2]."""
    start, end = boxes[:, :2], boxes[:, 2:]
    centres = (start + end) / 2
    on_bird = ((centres >= bird[0]) & (centres <= bird[1])).all(1)
    on_part = ((parts >= start[:, None]) & (parts < end[:, None])).all(2).any(1)
    return torch.stack([on_bird, on_part]).float().mean(1)


@torch.no_grad()
def measure(root: Path, checkpoint: Path) -> dict[str, Any]:
    """Percentages for one saved model that has a `regions` method."""
    model: Any = fgvc_fast.load(checkpoint)
    if not hasattr(model, "regions"):
        raise SystemExit(f"{checkpoint} holds a {model.spec.name} model, which chooses no regions")
    image_ids = {root / "images" / file: key for key, file in read_list(root / "images.txt").items()}
    birds = read_list(root / "bounding_boxes.txt")
    locations = torch.from_numpy(np.loadtxt(root / "parts" / "part_locs.txt", np.float32))  # image, part, x, y, visible

    chosen, truths = [], []
    for source, _ in read_dataset(root).held_out["test"]:
        assert isinstance(source, Path)
        image, key = read_image(source), image_ids[source]
        boxes, candidates = model.regions(model.preprocessing(image)[None])
        x, y, width, height = map(float, birds[key].split())
        bird = torch.tensor([[x, y], [min(x + width, image.width), min(y + height, image.height)]])
        parts = locations[(locations[:, 0] == key) & (locations[:, 4] == 1), 2:4]
        resized = model.preprocessing.resize(image).size
        chosen.append(boxes[0])
        truths.append([to_crop(points, image.size, resized, model.preprocessing) for points in (bird, parts)])

    regions = {
        "chosen": lambda index: chosen[index],
        "any_candidate": lambda index: candidates,
        "chosen_for_other_images": lambda index: torch.cat(chosen[:index] + chosen[index + 1 :]),
    }
    result = {"model": model.spec.name, "backbone": model.spec.backbone.name, "images": len(chosen)}
    for name, boxes_for in regions.items():
        rates = torch.stack([hit_rates(boxes_for(index), *truth) for index, truth in enumerate(truths)]).mean(0)
        on_bird, on_part = (round(100 * rate, 1) for rate in rates.tolist())
        result[name] = {"centre_in_bird_box": on_bird, "holds_a_part": on_part}
    return result


def main(cub: Path, *checkpoints: Path, output: Path | None = None) -> None:
    """Measure saved models.

    Args:
        cub: CUB-200-2011, or the subset that the accuracy benchmark builds.
        checkpoints: Saved nts_net, bpr_rpn, transfg or trs_deit models.
        output: A JSON file for the figures.
    """
    text = json.dumps([measure(cub_root(cub), checkpoint) for checkpoint in checkpoints], indent=2)
    print(text)
    if output:
        output.write_text(text + "\n")


if __name__ == "__main__":
    jsonargparse.auto_cli(main)
