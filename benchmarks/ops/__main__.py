"""python -m benchmarks.ops [--ops '[npair_loss]'] [--shape '{batch: 32, branches: 2, depth: 512}'] [--output FILE]"""

from itertools import zip_longest
from pathlib import Path
from typing import Any, Literal

import jsonargparse
import torch

from benchmarks.ops import machine, report, sweep
from benchmarks.ops.measure import measure, prepare
from benchmarks.ops.problems import PROBLEMS
from fgvc_fast.allocator import keep_freed_memory

FORMAT_VERSION = 1


def main(
    ops: list[str] | None = None,
    shape: dict[str, Any] | None = None,
    kinds: tuple[Literal["paper", "single", "large", "odd"], ...] = ("paper", "single", "large", "odd"),
    dtypes: tuple[Literal["float32", "bfloat16"], ...] = ("float32", "bfloat16"),
    seed: int = 0,
    device: Literal["cpu", "cuda"] = "cuda" if torch.cuda.is_available() else "cpu",
    baselines: bool = True,
    check_only: bool = False,
    output: Path | None = None,
) -> None:
    """Check, then time, each op against PyTorch.

    Args:
        ops: Which ops. Without it, all.
        shape: Your own sizes for one op, in place of the sweep; benchmarks/ops/problems.py names them.
        kinds: Which parts of the sweep.
        dtypes: Leave bfloat16 out on a processor that emulates it.
        seed: Draws the odd shapes.
        device: Without it, a GPU if there is one.
        baselines: Turn them off to time the kernels alone.
        check_only: Compile and check without timing, which fills the compiler's cache.
        output: A JSON file for the figures, rewritten after each workload.
    """
    names = list(PROBLEMS) if ops is None else ops
    if unknown := set(names) - set(PROBLEMS):
        raise SystemExit(f"error: no op {', '.join(sorted(unknown))}; choose from {', '.join(PROBLEMS)}")
    if shape is None:
        # The ops take turns, so that a run which is cut short has figures for all of them.
        sweeps = ([each for each in sweep.workloads(name, seed) if each.kind in kinds] for name in names)
        workloads = [each for turn in zip_longest(*sweeps) for each in turn if each]
    elif len(names) == 1:
        workloads = list(sweep.in_formats(names[0], "own", shape))
    else:
        raise SystemExit("error: --shape needs exactly one op in --ops")
    workloads = [workload for workload in workloads if workload.dtype in dtypes]

    keep_freed_memory()
    if check_only:
        for workload in workloads:
            prepare(workload, device, baselines)
        return
    header = {"format_version": FORMAT_VERSION, "seed": seed, **machine.describe(device, dtypes)}
    print(report.describe_machine(header), report.DETAIL_HEADER, sep="\n\n")
    records = []
    for workload in workloads:
        try:
            records.append(measure(workload, device, baselines))
        except (AssertionError, torch.OutOfMemoryError) as error:
            print(f"FAILED {workload}: {error}", flush=True)
            continue
        print(report.detail_row(records[-1]), flush=True)
        if output:
            report.write_results(output, header, records)
    if baselines and records:
        print("", report.summary_table(records), sep="\n")
    if len(records) < len(workloads):
        raise SystemExit(f"error: {len(workloads) - len(records)} workloads failed")


if __name__ == "__main__":
    jsonargparse.auto_cli(main)
