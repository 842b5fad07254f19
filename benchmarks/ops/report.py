"""Tables from the benchmark's records."""

import json
import math
import re
from pathlib import Path
from statistics import geometric_mean
from typing import Any

Record = dict[str, Any]

# Speed-ups that the CPU kernels aim for. Reaching FLOOR_SHARE of the floor's speed meets any op's target.
TARGETS = {
    "multi_excite": 2,
    "cross_channel_max_pool": 2,
    "mutual_channel_loss": 3,
    "bilinear_pool": 2,
    "anchor_nms": 3,
    "npair_loss": 2,
    "crop_regions": 2,
    "attention_rollout": 6,  # against the matrix chain
}
FLOOR_SHARE = 0.8
DETAIL_HEADER = (
    "| Op | Shape | Format | Forward | Step | Eager | Compiled | Peer | Floor | Speed-up | Memory, MiB |\n"
    "|---|---|---|--:|--:|--:|--:|--:|--:|--:|--:|"
)


def whole(record: Record) -> str:
    """The mode that covers all of the op."""
    return "step" if "step" in record else "forward"


def fastest(record: Record, *prefixes: str, mode: str | None = None) -> tuple[float, str]:
    """The lowest median among the sides whose names start so, and that side."""
    sides = record[mode or whole(record)].items()
    return min(((times[1], name) for name, times in sides if name.startswith(prefixes)), default=(math.nan, ""))


def expert(record: Record, mode: str | None = None) -> tuple[float, str]:
    return fastest(record, "eager", "compiled", "peer", mode=mode)


def speed_up(record: Record, mode: str | None = None) -> float:
    return expert(record, mode)[0] / fastest(record, "ours", mode=mode)[0]


def floor_share(record: Record) -> float:
    return record["floor"][whole(record)] / fastest(record, "ours")[0]


def memory(record: Record) -> tuple[float, float]:
    """MiB of ours and of the expert baseline."""
    peaks = record["peak_bytes"]
    return peaks["ours"] / 2**20, peaks.get(expert(record)[1], math.nan) / 2**20


def milliseconds(seconds: float) -> str:
    return "" if math.isnan(seconds) else f"{float(f'{1e3 * seconds:.3g}'):g}"


def describe_machine(header: Record) -> str:
    rates = " and ".join(f"{rate / 1e9:.0f} in {dtype}" for dtype, rate in header["operations_per_second"].items())
    where = (
        f"{header['threads']} threads, {header['instruction_set']}" if header["device"] == "cpu" else header["device"]
    )
    return (
        f"{header['hardware']} ({where}), torch {header['versions']['torch']}, seed {header['seed']}. "
        f"Copy rate {header['copy_bytes_per_second'] / 1e9:.0f} GB/s; matrix rate in GFLOP/s {rates}."
    )


def describe_shape(shape: Record) -> str:
    axes = [key for key in ("batch", "channels", "height", "width") if "channels" in shape]
    rest = [key if value is True else f"{key} {value}" for key, value in shape.items() if key not in axes and value]
    return ", ".join(["×".join(str(shape[key]) for key in axes), *rest] if axes else rest)


def detail_row(record: Record) -> str:
    """Times in milliseconds. Those after "Step" are for the whole step too."""
    times = [
        fastest(record, "ours", mode="forward")[0],
        *(fastest(record, s)[0] for s in ("ours", "eager", "compiled", "peer")),
    ]
    cells = [
        f"`{record['op']}`",
        describe_shape(record["shape"]),
        record["dtype"] + (", channels-last" if record["channels_last"] else ""),
        *map(milliseconds, [*times, record["floor"][whole(record)]]),
        f"{speed_up(record):.1f}×",
        "{:.1f} / {:.1f}".format(*memory(record)),
    ]
    if (replayed := f"{whole(record)}_replayed") in record:
        cells[-2] += f"; {speed_up(record, replayed):.1f}× in a graph, at {milliseconds(record[replayed]['ours'][1])}"
    return f"| {' | '.join(cells)} |"


def by_op(records: list[Record]) -> dict[str, list[Record]]:
    groups: dict[str, list[Record]] = {}
    for record in records:
        groups.setdefault(record["op"], []).append(record)
    return groups


def _verdict(op: str, records: list[Record], step: float, share: float) -> str:
    target = f"{TARGETS[op]}×" if op in TARGETS else f"{FLOOR_SHARE:.0%} of the floor"
    if op == "attention_rollout":
        chains = ("eager/matrix chain", "compiled/matrix chain")
        step = geometric_mean(fastest(record, *chains)[0] / fastest(record, "ours")[0] for record in records)
        target += f" the matrix chain ({step:.1f}×)"
    return f"{target}: {'met' if step >= TARGETS.get(op, math.inf) or share >= FLOOR_SHARE else '**missed**'}"


def summary_table(records: list[Record]) -> str:
    """Geometric means of the speed-ups over the expert baseline."""
    lines = [
        "| Op | Shapes | Forward | Step | Worst step | Of the floor's speed | Most extra memory, MiB | CPU target |",
        "|---|--:|--:|--:|--:|--:|--:|---|",
    ]
    for op, group in by_op(records).items():
        forward, step = (geometric_mean(speed_up(record, mode) for record in group) for mode in ("forward", None))
        worst, share = min(map(speed_up, group)), geometric_mean(map(floor_share, group))
        extra = max(0, *(ours - theirs for ours, theirs in map(memory, group)))
        figures = f"{forward:.1f}× | {step:.2f}× | {worst:.2f}× | {share:.0%} | {extra:.1f}"
        lines.append(f"| `{op}` | {len(group)} | {figures} | {_verdict(op, group, step, share)} |")
    return "\n".join(lines)


def write_results(path: Path, header: dict[str, Any], records: list[dict[str, Any]]) -> None:
    """A record per line, with four significant digits."""
    rows = ",\n".join(json.dumps(record) for record in records)
    text = f'{json.dumps(header)[:-1]}, "records": [\n{rows}\n]}}\n'
    path.write_text(re.sub(r"\d+\.\d{6,}(e-\d+)?", lambda number: f"{float(number[0]):.4g}", text))
