"""Builds the package, then tests and times it on a GPU, with no network and random weights.

    python benchmarks/gpu_check.py download        # beforehand, with a network: fills wheels/
    python benchmarks/gpu_check.py                 # every stage, the most informative first
    python benchmarks/gpu_check.py kernels ops     # or only these, after the build

It needs torch, torchvision and Triton to be installed, and nothing else. Logs and figures go to --output.
"""

import argparse
import os
import subprocess
import sys
import time
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
WHEELS, ENVIRONMENT = ROOT / "wheels", ROOT / "build" / "gpu_check"
PIP = [sys.executable, "-m", "pip", "--quiet"]
# The machine's own torch brings these.
PRESENT = ("torch", "filelock", "triton", "numpy", "pillow")


def stages(output: Path, device: str) -> dict[str, tuple[int, list[str]]]:
    """Each stage's limit in minutes, and its arguments to Python. With the build they take at most 25 minutes."""
    pytest = ["-m", "pytest", "--quiet", "--tb=short", "-p", "no:cacheprovider"]
    benchmark = ["-m", "benchmarks.ops", "--device", device]
    on_gpu = "(gpu or cuda) and not gpu_code"
    return {
        "golden": (1, [*pytest, "python_tests/ops/test_golden.py", "-k", on_gpu]),
        "kernels": (5, [*pytest, "python_tests/ops", "--ignore=python_tests/ops/test_golden.py", "-k", on_gpu]),
        "ops": (6, [*benchmark, "--kinds", "[paper]", "--output", str(output / "ops_paper.json")]),
        "train": (2, ["-m", "fgvc_fast", "train", "--model", "cse", "--out", str(output / f"run-{time.time():.0f}")]),
        "models": (5, [*pytest, "python_tests", "--ignore=python_tests/ops", "-k", "cuda or inductor"]),
        "large": (2, [*benchmark, "--kinds", "[large]", "--output", str(output / "ops_large.json")]),
    }


def download(python_version: str) -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    needs = project["project"]["dependencies"] + project["project"]["optional-dependencies"]["test"]
    needs += [*project["build-system"]["requires"], "huggingface_hub"]  # the last for timm
    command = [*PIP, "download", "--dest", str(WHEELS), "--only-binary=:all:", "--python-version", python_version]
    # timm apart, or pip would fetch a torch for it.
    subprocess.run([*command, "--no-deps", *(need for need in needs if need.startswith("timm"))], check=True)
    subprocess.run([*command, *(need for need in needs if not need.startswith((*PRESENT, "timm")))], check=True)


def run_stage(name: str, minutes: int, arguments: list[str], output: Path) -> bool:
    """Whether it passed. Its log and figures stay if it runs out of time."""
    variables = os.environ | {
        "PYTHONPATH": f"{ROOT}{os.pathsep}{ENVIRONMENT}",
        "PATH": os.pathsep.join([*(str(ENVIRONMENT / part) for part in ("cmake/data/bin", "bin")), os.environ["PATH"]]),
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_OFFLINE": "1",
    }
    log, start = output / f"{name}.log", time.monotonic()
    with log.open("w") as file:
        command = ["timeout", f"{minutes}m", sys.executable, *arguments]
        status = subprocess.run(command, cwd=ROOT, env=variables, stdout=file, stderr=file).returncode
    outcome = {0: "passed", 124: "ran out of time"}.get(status, "FAILED")
    print(
        *log.read_text().splitlines()[-15:], f"== {name} {outcome} after {time.monotonic() - start:.0f} s\n", sep="\n"
    )
    return status == 0


def main() -> int:
    names = list(stages(Path(), ""))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stages", nargs="*", help=f"download, or any of: {', '.join(names)}")
    parser.add_argument("--output", type=Path, default=ROOT / "runs" / "gpu_check")
    parser.add_argument("--device", default="cuda", help="cpu rehearses the check")
    parser.add_argument("--python-version", default="{}.{}".format(*sys.version_info), help="of the GPU's machine")
    options = parser.parse_args()
    if options.stages == ["download"]:
        download(options.python_version)
        return 0
    if unknown := set(options.stages) - set(names):
        parser.error(f"no stage {', '.join(sorted(unknown))}")

    output = options.output.resolve()
    output.mkdir(parents=True, exist_ok=True)
    if (wheels := sorted(map(str, WHEELS.glob("*.whl")))) and not ENVIRONMENT.exists():
        subprocess.run([*PIP, "install", "--no-index", "--no-deps", "--target", str(ENVIRONMENT), *wheels], check=True)
    # First, or the tests would pass in the interpreter.
    probe = f"import torch; print(torch.zeros(1, device={options.device!r}).device, torch.__version__)"
    if not run_stage("device", 1, ["-c", probe], output):
        return 1
    if not run_stage("build", 3, ["setup.py", "build_ext", "--inplace"], output):
        return 1
    planned = stages(output, options.device)
    passed = [run_stage(name, *planned[name], output) for name in options.stages or names]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
