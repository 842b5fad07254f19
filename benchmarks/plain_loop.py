"""The baseline for time to accuracy: a plain timm classifier, as a careful user would train it."""

import math
from pathlib import Path

import jsonargparse
import numpy as np
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from fgvc_fast.allocator import keep_freed_memory

SIZE, RESIZED, BATCH, WARMUP_STEPS = 224, 300, 16, 20
LR, HEAD_LR = 0.002, 0.02
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def read_cub(root: Path) -> tuple[Tensor, Tensor, Tensor]:
    """Every image decoded beforehand as uint8 [N, 300, 300, 3], its label, and whether it is for training."""
    names, labels, splits = (
        [line.split()[1] for line in (root / f"{name}.txt").read_text().splitlines()]
        for name in ("images", "image_class_labels", "train_test_split")
    )
    pictures = [Image.open(root / "images" / name).convert("RGB") for name in names]
    pixels = np.stack(
        [np.asarray(picture.resize((RESIZED, RESIZED), Image.Resampling.BILINEAR)) for picture in pictures]
    )
    return torch.from_numpy(pixels), torch.tensor([*map(int, labels)]) - 1, torch.tensor([*map(int, splits)]).bool()


def random_crop(image: Tensor) -> Tensor:
    top, left = torch.randint(RESIZED - SIZE + 1, (2,)).tolist()
    crop = image[top : top + SIZE, left : left + SIZE]
    return crop.flip(1) if torch.rand(()) < 0.5 else crop


def main(data: Path, backbone: str, epochs: int, seed: int) -> None:
    """Train with SGD in bfloat16 and channels-last, and print the test top-1."""
    keep_freed_memory()
    torch.manual_seed(seed)
    pixels, labels, trains = read_cub(data)
    model = timm.create_model(backbone, pretrained=True, num_classes=int(labels.max()) + 1)
    model.to(DEVICE).to(memory_format=torch.channels_last)
    config = timm.data.resolve_model_data_config(model)
    mean, std = (255 * torch.tensor(config[name], device=DEVICE) for name in ("mean", "std"))

    def logits_of(crops: Tensor) -> Tensor:
        with torch.autocast(DEVICE, torch.bfloat16):
            return model(((crops.to(DEVICE) - mean) / std).permute(0, 3, 1, 2)).float()

    head = list(model.get_classifier().parameters())  # type: ignore[operator]
    body = [parameter for parameter in model.parameters() if parameter not in set(head)]
    groups = [{"params": body, "lr": LR}, {"params": head, "lr": HEAD_LR}]
    optimizer = torch.optim.SGD(groups, momentum=0.9, weight_decay=5e-4, fused=True)
    train = trains.nonzero()[:, 0]
    steps = epochs * (len(train) // BATCH)

    def factor(step: int) -> float:
        past = (step - WARMUP_STEPS) / (steps - WARMUP_STEPS)
        return (step + 1) / WARMUP_STEPS if past < 0 else (1 + math.cos(math.pi * past)) / 2

    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    for _ in range(epochs):
        for batch in train[torch.randperm(len(train))].split(BATCH)[: steps // epochs]:
            crops = torch.stack([random_crop(image) for image in pixels[batch]])
            F.cross_entropy(logits_of(crops), labels[batch].to(DEVICE)).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()

    model.eval()
    centre = slice((RESIZED - SIZE) // 2, (RESIZED + SIZE) // 2)
    with torch.no_grad():
        predicted = torch.cat([logits_of(crops).argmax(1) for crops in pixels[~trains, centre, centre].split(BATCH)])
    print(100 * (predicted.cpu() == labels[~trains]).double().mean().item())


if __name__ == "__main__":
    jsonargparse.auto_cli(main)
