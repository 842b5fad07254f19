"""Builds the package, then tests and times it on a GPU, with no network and random weights.

    python benchmarks/gpu_check.py download        # beforehand, with a network: fills wheels/
    python benchmarks/gpu_check.py                 # every stage, in 30 minutes at most
    python benchmarks/gpu_check.py tests ops       # or only these

It needs torch, torchvision and Triton to be installed, and nothing else. Logs and figures go to --output.
"""

import argparse
import hashlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import time
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
WHEELS = ROOT / "wheels"
PIP = [sys.executable, "-m", "pip", "--quiet"]
OF_TORCH = {"torch", "torchvision", "triton"}  # the machine's own
TIMED_OUT = 124  # the exit status of `timeout`

Command = list[str]


class Stage(NamedTuple):
    minutes: float  # for all of its commands
    commands: list[Command]


BUILD = Stage(3, [[sys.executable, "setup.py", "build_ext", "--inplace"]])


def stages(output: Path, device: str, models: str) -> dict[str, Stage]:
    """In the order in which a fault in one would spoil the next."""
    python = [sys.executable, "-m"]
    check = [*python, "fgvc_fast", "info", "--check", "--device", device]
    workers = min(max((os.cpu_count() or 1) // 2, 1), 8)
    pytest = ["env", "OMP_NUM_THREADS=1", "TORCHINDUCTOR_COMPILE_THREADS=2", *python, "pytest", f"-n{workers}"]
    pytest += ["--quiet", "--tb=short", "-p", "no:cacheprovider"]
    # Torch's allocator would hide an overrun inside its own blocks.
    sanitizer = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer", "--error-exitcode=1"]
    sanitized = [[*sanitizer, "--report-api-errors=no", f"--tool={tool}", *check] for tool in ("memcheck", "racecheck")]

    def benchmark(name: str, *options: str) -> list[Command]:
        return [[*python, f"benchmarks.{name}", *options, "--output", str(output / f"{name}.json")]]

    return {
        "check": Stage(1, [check]),
        "tests": Stage(6, [[*pytest, "-k", "not inductor"]]),
        "sanitizer": Stage(2, sanitized if shutil.which("compute-sanitizer") else []),
        "train": Stage(5, [["env", "FGVC_FAST_TEST_INDUCTOR=1", *pytest, "-k", "inductor"]]),
        "ops": Stage(4, benchmark("ops", "--device", device, "--kinds", "[paper]")),
        "loader": Stage(3, benchmark("loader", "--seconds", "1")),
        "steps": Stage(6, benchmark("steps", "--device", device, "--models", models)),
    }


def _name(text: str) -> str:
    """The project that a requirement, a line of `pip freeze` or a wheel's first field names."""
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", text)[0]).lower()


def requirements() -> list[str]:
    """What the build, the package and its tests need beside torch, with the package's own extras spelt out."""
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project = settings["project"]

    def spelt_out(needs: list[str]) -> Iterator[str]:
        for need in needs:
            if _name(need) == project["name"]:
                for extra in re.findall(r"[\w-]+", need.partition("[")[2]):
                    yield from spelt_out(project["optional-dependencies"][extra])
            elif _name(need) not in OF_TORCH:
                yield need

    needs = settings["build-system"]["requires"] + project["dependencies"] + project["optional-dependencies"]["test"]
    return list(spelt_out(needs))


def download(python_version: str, have: Path | None) -> None:
    present = set(map(_name, have.read_text().splitlines())) if have else set()
    for wheel in WHEELS.glob("*.whl"):  # two versions of one would stop the installation
        wheel.unlink()
    command = [*PIP, "download", "--dest", str(WHEELS), "--only-binary=:all:", "--python-version", python_version]
    needs = {_name(need): need for need in requirements()}
    # timm apart, or pip would fetch a torch for it.
    subprocess.run([*command, "--no-deps", needs.pop("timm")], check=True)
    subprocess.run([*command, *needs.values(), "huggingface_hub"], check=True)
    for wheel in WHEELS.glob("*.whl"):
        if _name(wheel.name.partition("-")[0]) in present:
            wheel.unlink()
    sizes = [wheel.stat().st_size for wheel in WHEELS.glob("*.whl")]
    print(f"{len(sizes)} wheels, {sum(sizes) / 1e6:.0f} MB, in {WHEELS}")


def install_wheels() -> dict[str, str]:
    """Install them beside the machine's packages, once, and return the variables that put them first."""
    wheels = sorted(map(str, WHEELS.glob("*.whl")))
    folder = ROOT / "build" / f"gpu_check-{hashlib.sha256(repr(wheels).encode()).hexdigest()[:8]}"
    if wheels and not folder.exists():
        command = [*PIP, "install", "--no-index", "--no-deps", "--no-compile", "--target", str(folder)]
        subprocess.run([*command, *wheels], check=True)
    return {
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(folder), *filter(None, [os.environ.get("PYTHONPATH")])]),
        "PATH": os.pathsep.join([str(folder / "cmake/data/bin"), str(folder / "bin"), os.environ["PATH"]]),
    }


def is_built() -> bool:
    extension = ROOT / "fgvc_fast" / f"_C{sysconfig.get_config_var('EXT_SUFFIX')}"
    sources = [ROOT / "CMakeLists.txt", *(ROOT / "csrc").rglob("*"), *(ROOT / "kernels").rglob("*")]
    return extension.exists() and all(source.stat().st_mtime < extension.stat().st_mtime for source in sources)


def run_stage(name: str, stage: Stage, output: Path, variables: dict[str, str]) -> str:
    """Its outcome. Its log and figures stay if it runs out of time."""
    log, start, statuses = output / f"{name}.log", time.monotonic(), []
    with log.open("w") as file:
        for command in stage.commands:
            left = max(start + 60 * stage.minutes - time.monotonic(), 0.1)
            limited = ["timeout", "--kill-after=10", f"{left:.1f}", *command]
            statuses.append(subprocess.run(limited, cwd=ROOT, env=variables, stdout=file, stderr=file).returncode)
    if not statuses:
        outcome = "skipped"
    else:
        outcome = "FAILED" if set(statuses) - {0, TIMED_OUT} else "ran out of time" if any(statuses) else "passed"
    tail = log.read_text(errors="replace").splitlines()[-15:]
    print(*tail, f"== {name} {outcome} after {time.monotonic() - start:.0f} s\n", sep="\n", flush=True)
    return outcome


def main() -> int:
    names = list(stages(Path(), "", ""))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stages", nargs="*", help=f"download, or any of: {', '.join(names)}")
    parser.add_argument("--output", type=Path, default=ROOT / "runs" / "gpu_check")
    parser.add_argument("--device", default="cuda", choices=("cuda", "cpu"), help="cpu rehearses the check")
    parser.add_argument("--models", default="[cse,baran]", help="those that the steps stage times")
    parser.add_argument("--minutes", type=float, help="another limit for each stage and for the build")
    parser.add_argument("--python-version", default="{}.{}".format(*sys.version_info), help="of the GPU's machine")
    parser.add_argument("--have", type=Path, help="that machine's `pip freeze`: download leaves these packages out")
    options = parser.parse_args()
    if options.stages == ["download"]:
        download(options.python_version, options.have)
        return 0
    if unknown := set(options.stages) - set(names):
        parser.error(f"no stage {', '.join(sorted(unknown))}")
    # First, or the tests would pass in the interpreter.
    if subprocess.run([sys.executable, "-c", f"import torch; torch.zeros(1, device={options.device!r})"]).returncode:
        parser.error(f"torch cannot use the device {options.device}")

    output = options.output.resolve()
    output.mkdir(parents=True, exist_ok=True)
    variables = os.environ | install_wheels() | {"PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    every, outcomes = stages(output, options.device, options.models), {}
    planned = {} if is_built() else {"build": BUILD}
    for name, stage in (planned | {name: every[name] for name in options.stages or names}).items():
        outcomes[name] = run_stage(name, stage._replace(minutes=options.minutes or stage.minutes), output, variables)
        if outcomes.get("build", "passed") != "passed":
            break
    print(*(f"{name}: {outcome}" for name, outcome in outcomes.items()), sep="\n")
    return 0 if set(outcomes.values()) <= {"passed", "skipped"} else 1


if __name__ == "__main__":
    sys.exit(main())
