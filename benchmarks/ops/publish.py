"""python -m benchmarks.ops.publish: rewrites the docs' tables and chart from benchmarks/results."""

import json
import re
from pathlib import Path
from statistics import geometric_mean

from matplotlib import pyplot, ticker

from benchmarks import convolutions
from benchmarks.ops import report
from benchmarks.ops.report import Record
from benchmarks.steps import report as step_report

ROOT = Path(__file__).resolve().parents[2]
MAIN = "ops_cpu"  # the results that the README and the chart show
HEADLINE_MODELS = ("plain", "osme_mamc", "cse", "baran", "bpr_rpn", "trs_deit")


def headline(records: list[Record]) -> str:
    """Each op at its usual shape, in float32."""
    lines = ["| Op | Shape | Ours, ms | Eager | Compiled | Speed-up |", "|---|---|--:|--:|--:|--:|"]
    for op, (usual, *_) in report.by_op(records).items():
        times = (report.milliseconds(report.fastest(usual, side)[0]) for side in ("ours", "eager", "compiled"))
        cells = [f"`{op}`", report.describe_shape(usual["shape"]), *times, f"{report.speed_up(usual):.1f}×"]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def draw(results: Record, path: Path) -> None:
    groups = report.by_op(results["records"])
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fgvc_fast"})
    figure, axes = pyplot.subplots(figsize=(8, 4.2), layout="constrained")
    for row, group in enumerate(groups.values()):
        for dtype, colour, shift in (("float32", "tab:blue", -0.13), ("bfloat16", "tab:orange", 0.13)):
            ratios = [report.speed_up(record) for record in group if record["dtype"] == dtype]
            axes.scatter(ratios, [row + shift] * len(ratios), s=18, color=colour, label=None if row else dtype)
        mean = geometric_mean(map(report.speed_up, group))
        axes.scatter(mean, row, marker="|", s=330, color="black", label=None if row else "geometric mean")
    axes.axvline(1, color="grey", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}×"))
    axes.set_yticks(range(len(groups)), list(groups))
    axes.invert_yaxis()
    axes.grid(axis="x", alpha=0.3)
    axes.set_xlabel("Speed-up over the fastest PyTorch, forward + backward; a dot per shape")
    axes.set_title(f"{results['hardware']}, {results['threads']} threads")
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.13), ncols=3, frameon=False)
    figure.savefig(path, metadata={"Date": None})


def fill(page: Path, blocks: dict[str, str]) -> None:
    """Replace what stands between `<!-- name -->` and `<!-- end -->`."""
    pattern = r"(<!-- ([\w .]+) -->\n).*?(<!-- end -->)"
    page.write_text(re.sub(pattern, lambda m: f"{m[1]}{blocks[m[2]]}\n{m[3]}", page.read_text(), flags=re.DOTALL))


def main() -> None:
    blocks = {}
    for path in sorted((ROOT / "benchmarks" / "results").glob("ops_*.json")):
        results = json.loads(path.read_text())
        records = [record for group in report.by_op(results["records"]).values() for record in group]
        blocks[f"{path.stem} summary"] = f"{report.describe_machine(results)}\n\n{report.summary_table(records)}"
        blocks[f"{path.stem} shapes"] = "\n".join([report.DETAIL_HEADER, *map(report.detail_row, records)])
        if path.stem == MAIN:
            blocks["headline"] = headline(records)
            draw(results, ROOT / "docs" / "speed-ups.svg")
    for path in (ROOT / "benchmarks" / "results").glob("steps_*.json"):
        results = json.loads(path.read_text())
        blocks[f"{path.stem} machine"] = report.describe_machine(results)
        blocks[f"{path.stem} headline"] = step_report.headline(results["records"], HEADLINE_MODELS)
        blocks |= {f"{path.stem} {mode}": step_report.table(results["records"], mode) for mode in step_report.HEADERS}
    for path in (ROOT / "benchmarks" / "results").glob("convolutions_*.json"):
        results = json.loads(path.read_text())
        blocks[path.stem] = f"{report.describe_machine(results)}\n\n{convolutions.table(results['records'])}"
    for page in ("README.md", "docs/performance.md", "docs/op-timings.md", "docs/steps.md", "docs/convolution.md"):
        fill(ROOT / page, blocks)


if __name__ == "__main__":
    main()
