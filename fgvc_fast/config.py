"""The one typed configuration behind `train()`, the command and YAML files."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from fgvc_fast.validation import InputError, check_range, nested_settings

DEFAULT_IMAGE_SIZE = 448

Augmentation = Literal[
    "crop", "flip", "vertical_flip", "affine", "blur", "noise", "colour", "sharpness", "auto_augment"
]
Precision = Literal["auto", "float32", "bfloat16", "float16"]

# These suit a run to its machine, and may change when it is resumed. The data may move, but must stay the same.
MACHINE_SETTINGS = frozenset(
    {"data", "out", "cache", "device", "precision", "compile", "cuda_graphs", "workers", "accumulate"}
    | {"log_every", "checkpoint_every", "tensorboard"}
)


def divide_batch(batch_size: int, ranks: int, accumulate: int) -> int:
    """The images in one rank's one pass."""
    if batch_size % (ranks * accumulate):
        raise InputError(
            f"batch_size is the total over {ranks} ranks with {accumulate} passes each, so it must be a multiple of "
            f"{ranks * accumulate}, got {batch_size}"
        )
    return batch_size // (ranks * accumulate)


@nested_settings("phase setting")
@dataclass(frozen=True)
class Phase:
    """A stretch of training with its own optimiser state, warm-up and schedule.

    Args:
        share: Its length, relative to the other phases.
        freeze_backbone: Train only the layers after the backbone.
        lr_scale: Factor on both learning rates.
        weight_decay: Replaces the run's weight decay.
    """

    share: float = 1.0
    freeze_backbone: bool = False
    lr_scale: float = 1.0
    weight_decay: float | None = None

    def __post_init__(self) -> None:
        check_range(1e-6, share=self.share)
        check_range(0, lr_scale=self.lr_scale, weight_decay=self.weight_decay)


@dataclass(frozen=True)
class TrainConfig:
    """Settings of a training run. The recipe adapts those that you leave out to the model, weights and data.

    Args:
        model: The method; `fgvc-fast info` lists them with their options.
        options: The model's own options, as in --options.pooling=max.
        data: A CSV file, a folder per class, or the folder of CUB-200-2011, Stanford Cars, Stanford Dogs,
            FGVC-Aircraft or Flowers-102. Without it, the built-in generated images.
        out: Folder for the model and result. Without it, a new one under runs/. An unfinished run there goes on.
        recipe: Good results in few epochs, or the paper's settings.
        dataset: Whose settings the recipe uses, where they differ. Without it, told from the data's layout.
        backbone: A timm name such as resnet50.tv_in1k. Without it, the paper's.
        pretrained: Start from the backbone's published weights.
        frozen_stages: This many of the backbone's first stages, and its stem, keep their weights and statistics.
        frozen_statistics: All of the backbone's BatchNorm layers keep their statistics, and do not use the batch's.
        image_size: Side of the square that the model sees.
        image_scales: Training passes through these shares of image_size in equal stretches, as in [0.5, 0.75, 1].
        resize_ratio: Images are resized to image_size times this, then cropped.
        keep_aspect: Resize the short side instead of both sides.
        augment: Random changes to training images. Without "crop", the crop is central.
        holdout: Share of each class's training images to score on, in place of the data's own held-out splits.
        select: Keep the last epoch's model, or the best on a validation split. The reported split never chooses.
        validate_every: Epochs between scores on the validation split. Without it, 1 if select is best, else never.
        validation_share: Share of each class's training images to validate on, if the data have no split for that.
        epochs: Passes over the training images, all phases together.
        batch_size: Images in a step, over all ranks together.
        accumulate: Each rank takes its part of a step in this many passes, which needs less memory.
        optimizer: SGD has momentum 0.9.
        lr: Peak learning rate of the backbone.
        head_lr: Peak learning rate of the layers after the backbone. Without it, the recipe's, or else lr.
        weight_decay: SGD decays every parameter; AdamW spares biases and normalisation layers.
        clip_grad_norm: Limit on the norm of the whole gradient.
        warmup: Share of each phase in which the rates rise from zero.
        schedule: How the rates fall in each phase.
        decay_every: The step and exponential schedules multiply by decay_factor in this many epochs.
        decay_at: The milestones schedule multiplies by decay_factor at these shares of the phase.
        decay_factor: See decay_every and decay_at.
        average: The model ends as the mean of its weights over this last share of the steps.
        phases: Stretches of training, as in [{share: 1, freeze_backbone: true}, {share: 2}].
        seed: Seeds the new weights, the order of images and the augmentation.
        device: Such as cpu or cuda:1. Without it, a GPU if there is one.
        precision: auto is bfloat16 where the hardware has it, float16 on older GPUs with tensor cores, else float32.
        compile: Compile the whole objective. Without it, only on a GPU.
        cuda_graphs: On a GPU, replay the compiled passes as CUDA graphs.
        workers: Threads that prepare batches that are not on the device. Without it, up to 8 on a GPU.
        cache: Folder for the decoded images. Without it, one in your cache folder.
        log_every: Steps between reads of the losses, each of which waits for the device.
        checkpoint_every: Seconds between checkpoints.
        tensorboard: Also write the metrics for TensorBoard.
    """

    model: str = "plain"
    options: dict[str, Any] = field(default_factory=dict)
    data: Path | None = None
    out: Path | None = None
    recipe: Literal["default", "paper"] = "default"
    dataset: Literal["builtin", "cub", "cars", "dogs", "aircraft", "flowers", "other"] | None = None

    backbone: str | None = None
    pretrained: bool = True
    frozen_stages: int = 0
    frozen_statistics: bool = False
    image_size: int = DEFAULT_IMAGE_SIZE
    image_scales: tuple[float, ...] = (1.0,)
    resize_ratio: float = 1.34
    keep_aspect: bool = False
    augment: tuple[Augmentation, ...] = ("crop", "flip")
    holdout: float | None = None
    select: Literal["last", "best"] = "last"
    validate_every: int | None = None
    validation_share: float = 0.1

    epochs: int = 15
    batch_size: int = 16
    accumulate: int = 1
    optimizer: Literal["adamw", "sgd"] = "adamw"
    lr: float = 1e-4
    head_lr: float | None = None
    weight_decay: float = 0.05
    clip_grad_norm: float | None = None
    warmup: float = 0.1
    schedule: Literal["cosine", "step", "exponential", "milestones", "constant"] = "cosine"
    decay_every: float = 30.0
    decay_at: tuple[float, ...] = ()
    decay_factor: float = 0.1
    average: float = 0.0
    phases: tuple[Phase, ...] = (Phase(),)

    seed: int = 0
    device: str | None = None
    precision: Precision = "auto"
    compile: bool | None = None
    cuda_graphs: bool = True
    workers: int | None = None
    cache: Path | None = None
    log_every: int = 20
    checkpoint_every: float = 60.0
    tensorboard: bool = False

    def __post_init__(self) -> None:
        check_range(
            1, epochs=self.epochs, batch_size=self.batch_size, accumulate=self.accumulate, log_every=self.log_every
        )
        check_range(1, 4, resize_ratio=self.resize_ratio)
        check_range(0, lr=self.lr, head_lr=self.head_lr, weight_decay=self.weight_decay, workers=self.workers)
        check_range(0, 3, frozen_stages=self.frozen_stages)
        check_range(0, 2**32 - 1, seed=self.seed)
        check_range(1e-6, clip_grad_norm=self.clip_grad_norm, decay_every=self.decay_every)
        check_range(0, 1, warmup=self.warmup, decay_factor=self.decay_factor, average=self.average)
        check_range(0.01, 0.9, holdout=self.holdout, validation_share=self.validation_share)
        check_range(1, validate_every=self.validate_every)
        check_range(0, checkpoint_every=self.checkpoint_every)
        for share in self.decay_at:
            check_range(0, 1, decay_at=share)
        for scale in self.image_scales:
            check_range(0.1, 1, image_scales=scale)
        if not self.phases or not self.image_scales:
            raise InputError("phases and image_scales must each hold at least one entry")

    def pass_size(self, ranks: int) -> int:
        """The images that the model sees at once, when `ranks` share the run."""
        images = divide_batch(self.batch_size, ranks, self.accumulate)
        if images == 1 and min(self.training_sizes) <= 64:
            raise InputError("BatchNorm cannot train on one image this small; raise batch_size or image_size")
        return images

    @property
    def training_sizes(self) -> list[int]:
        """The side of the images at each of `image_scales`. Reduced sides are multiples of 16, from 32 up."""
        reduced = {scale: max(16 * round(scale * self.image_size / 16), 32) for scale in self.image_scales if scale < 1}
        return [min(reduced.get(scale, self.image_size), self.image_size) for scale in self.image_scales]
