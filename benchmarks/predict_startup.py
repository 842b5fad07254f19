"""Times `--help`, and what `predict` on one image adds to importing torch and timm and reading the weights.

python -m benchmarks.predict_startup
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from fgvc_fast.data.builtin import draw_bird
from fgvc_fast.models import create_model, save

ROUNDS = 5


def seconds(*arguments: str | Path) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        model, image = Path(folder, "model.safetensors"), Path(folder, "bird.jpg")
        save(create_model("cse", 200, backbone="resnet50", image_size=448, pretrained=False), model)
        draw_bird(0, 0).resize((500, 375)).save(image)
        commands: dict[str, list[str | Path]] = {
            "--help": ["-m", "fgvc_fast", "predict", "--help"],
            "imports and weights": ["-c", "import sys, timm, safetensors.torch as s; s.load_file(sys.argv[1])", model],
            "predict": ["-m", "fgvc_fast", "predict", model, image, "--device", "cpu"],
        }
        rounds = [[seconds(*command) for command in commands.values()] for _ in range(ROUNDS)]
    for name, times in zip(commands, zip(*rounds, strict=True), strict=True):
        print(f"{name}: median {statistics.median(times):.2f} s, from {min(times):.2f} to {max(times):.2f}")


if __name__ == "__main__":
    main()
