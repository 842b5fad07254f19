"""Top-1 of every model on 20 easily confused species of CUB-200-2011, beside `plain` on the same backbone.

    python -m benchmarks.accuracy path/to/CUB_200_2011

Each model trains with its default recipe. Finished runs under --work are reused, so the command can be interrupted,
or repeated with more seeds.
"""

import json
import statistics
from pathlib import Path
from typing import Any

import jsonargparse

import fgvc_fast
from benchmarks.cub20 import build_subset
from fgvc_fast.allocator import keep_freed_memory
from fgvc_fast.engine.result import MODEL_FILE, RESULT_FILE
from fgvc_fast.recipes import resolve

RESNET = "resnet18.a1_in1k"
RESNEXT = "resnext50_32x4d.a1h_in1k"
VIT = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
BACKBONES = {"baran": RESNEXT, "transfg": VIT, "trs_deit": VIT}  # the others take RESNET
SETTINGS = {
    RESNET: {"image_size": 224, "epochs": 6},
    VIT: {"image_size": 224, "epochs": 6},
    RESNEXT: {"image_size": 160, "epochs": 4},  # two ResNeXt-50s with split attention are slow on a CPU
}


def run_folder(work: Path, model: str, backbone: str, seed: int) -> Path:
    """Where one run is kept."""
    return work / f"{model}-{backbone}-seed{seed}"


def settings_of(work: Path, model: str, backbone: str, seed: int) -> dict[str, Any]:
    """The arguments of `train` for one run."""
    options = {"cal": {"test_views": 8}, "trs_deit": {"teacher": run_folder(work, "cal", RESNET, 0) / MODEL_FILE}}
    settings = {"model": model, "backbone": backbone, "seed": seed, "options": options.get(model, {})}
    return settings | SETTINGS[backbone] | {"data": work / "cub20", "out": run_folder(work, model, backbone, seed)}


def run(work: Path, model: str, backbone: str, seed: int) -> None:
    """Train one model, unless that has been done."""
    settings = settings_of(work, model, backbone, seed)
    if not (settings["out"] / RESULT_FILE).exists():
        if model == "trs_deit":
            run(work, "cal", RESNET, 0)
        print(f"{settings['out'].name}: {fgvc_fast.train(**settings).top1:.1f}", flush=True)


def collect(work: Path) -> dict[str, Any]:
    """Every finished run under `work`, as top-1 by backbone, model and seed."""
    top1: dict[str, dict[str, dict[int, float]]] = {}
    environments = []
    for file in sorted(work.glob(f"*/{RESULT_FILE}")):
        record = json.loads(file.read_text())
        config = resolve(record["config"], "cub")
        backbone = str(config.backbone)
        if config != resolve(settings_of(work, config.model, backbone, config.seed), "cub"):
            raise SystemExit(f"{file.parent} was trained with other settings than today's; remove it")
        environment = {key: record["environment"][key] for key in ("hardware", "threads", "precision", "versions")}
        if environment not in environments:
            environments.append(environment)
        for procedure, score in record["scores"]["test"].items():
            name = config.model if procedure == "standard" else f"{config.model}, {procedure}"
            top1.setdefault(backbone, {}).setdefault(name, {})[config.seed] = round(score["top1"], 3)
    return {"settings": SETTINGS, "environments": environments, "top1": top1}


def print_table(top1: dict[str, dict[str, dict[int, float]]]) -> None:
    """Print means over seeds as Markdown. A gain is over `plain`'s runs with the same seeds."""
    print("| Backbone | Model | Top-1 | Against `plain` | Each seed |\n|---|---|--:|--:|---|")
    for backbone, models in top1.items():
        for model in sorted(models, key=lambda name: name != "plain"):
            runs, plain = models[model], models.get("plain", {})
            gains = [runs[seed] - plain[seed] for seed in runs if seed in plain and model != "plain"]
            gain = f"{statistics.mean(gains):+.1f}" if gains else ""
            each = ", ".join(f"{value:.1f}" for value in runs.values())
            print(f"| `{backbone}` | `{model}` | {statistics.mean(runs.values()):.1f} | {gain} | {each} |")


def main(
    cub: Path,
    models: list[str] | None = None,
    seeds: tuple[int, ...] = (0,),
    work: Path = Path("runs/accuracy"),
    output: Path | None = None,
) -> None:
    """Train the models and print their accuracy.

    Args:
        cub: An official copy of CUB-200-2011.
        models: Which to train, as in [cse,cal]. Without it, all.
        seeds: One run for each.
        work: Where the subset and the runs are kept.
        output: A JSON file for the figures.
    """
    keep_freed_memory()
    work = work.absolute()
    build_subset(cub, work / "cub20")
    for seed in seeds:
        for model in fgvc_fast.list_models() if models is None else models:
            for name in ("plain", model):
                run(work, name, BACKBONES.get(model, RESNET), seed)
    results = collect(work)
    print_table(results["top1"])
    if output:
        output.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    jsonargparse.auto_cli(main)
