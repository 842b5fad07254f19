"""The step benchmark's records as Markdown."""

from benchmarks.ops.report import Record

HEADERS = {
    "training": (
        "| Model | Batch | Images/s | Over the expert | Over as published | Of the floor's speed | "
        "Memory, GiB | Forward, backward, optimiser |\n|---|--:|--:|--:|--:|--:|--:|--:|"
    ),
    "inference": (
        "| Model | Batch | Images/s | Over the expert | Over as published | Of the floor's speed | "
        "Memory, GiB |\n|---|--:|--:|--:|--:|--:|--:|"
    ),
}


def set_floors(records: list[Record], operations_per_second: float) -> None:
    for record in records:
        for mode in HEADERS:
            record[mode]["floor"] = record[mode]["operations"] / operations_per_second


def speed_up(record: Record, mode: str, baseline: str) -> float:
    seconds = record[mode]["seconds"]
    return seconds[baseline][1] / seconds["ours"][1]


def images_per_second(record: Record, mode: str) -> float:
    return record["batch_size"] / record[mode]["seconds"]["ours"][1]


def row(record: Record, mode: str) -> str:
    figures = record[mode]
    cells = [
        f"`{record['model']}`",
        str(record["batch_size"]),
        f"{images_per_second(record, mode):.3g}",
        f"{speed_up(record, mode, 'expert'):.2f}×",
        f"{speed_up(record, mode, 'published'):.1f}×",
        f"{figures['floor'] / figures['seconds']['ours'][1]:.0%}",
        " / ".join(f"{figures['peak_bytes'][side] / 2**30:.2f}" for side in ("ours", "expert", "published")),
    ]
    if phases := figures.get("phases"):
        cells.append(", ".join(f"{seconds / sum(phases.values()):.0%}" for seconds in phases.values()))
    return f"| {' | '.join(cells)} |"


def table(records: list[Record], mode: str) -> str:
    return "\n".join([HEADERS[mode], *(row(record, mode) for record in records)])


def headline(records: list[Record], models: tuple[str, ...]) -> str:
    lines = [
        "| Model | Training, images/s | Over compiled PyTorch | Over as published | Inference over compiled PyTorch |",
        "|---|--:|--:|--:|--:|",
    ]
    for record in (record for record in records if record["model"] in models):
        lines.append(
            f"| `{record['model']}` | {images_per_second(record, 'training'):.1f} "
            f"| {speed_up(record, 'training', 'expert'):.2f}× | {speed_up(record, 'training', 'published'):.1f}× "
            f"| {speed_up(record, 'inference', 'expert'):.2f}× |"
        )
    return "\n".join(lines)
