"""A model as one file that runs without this library: ONNX, or a `torch.export` archive."""

import copy
import json
from collections.abc import Callable
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram

from fgvc_fast import __version__, ops
from fgvc_fast.files import atomic_write
from fgvc_fast.inference.agreement import ExportError, check_agreement
from fgvc_fast.models import Model
from fgvc_fast.validation import InputError

HEADER_KEY = "fgvc_fast"
FORMAT_VERSION = 1
ONNX_OPSET = 20
ONNX_MAX_WEIGHTS = 1536 * 2**20  # bytes; beyond them torch moves the weights to a second file


def _header(model: Model[Any]) -> str:
    return json.dumps(
        {
            "format_version": FORMAT_VERSION,
            "library_version": __version__,
            "model": model.spec.name,
            "backbone": model.spec.backbone.name,
            "classes": model.classes,
            "preprocessing": asdict(model.preprocessing),
        }
    )


def _trace(model: Model[Any]) -> ExportedProgram:
    size = model.preprocessing.image_size
    example = torch.zeros(2, 3, size, size)  # a batch of one would be taken for a constant
    with ops.use_backend("reference"):
        program = torch.export.export(model, (example,), dynamic_shapes=({0: Dim("batch", min=1)},))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it would publish this machine's paths and source lines
    return program


def _write_pt2(program: ExportedProgram, header: str, path: Path) -> Callable[[Tensor], Tensor]:
    program.example_inputs = None  # they would be stored as a pickle
    with path.open("wb") as file:
        torch.export.save(program, file, extra_files={HEADER_KEY: header})
    return torch.export.load(path).module()


def _write_onnx(program: ExportedProgram, header: str, path: Path) -> Callable[[Tensor], Tensor]:
    import onnxruntime

    converted = torch.onnx.export(
        program,
        input_names=["images"],
        output_names=["logits"],
        dynamic_shapes=({0: "batch"},),
        opset_version=ONNX_OPSET,
        verbose=False,
    )
    assert converted is not None
    converted.model.metadata_props[HEADER_KEY] = header
    converted.save(path)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda images: torch.from_numpy(session.run(None, {"images": images.numpy()})[0])


def _check_onnx(model: Model[Any]) -> None:
    if missing := [name for name in ("onnx", "onnxruntime", "onnxscript") if not find_spec(name)]:
        raise InputError(f"ONNX export needs more packages: pip install {' '.join(missing)}")
    if (size := 4 * sum(weight.numel() for weight in model.parameters())) > ONNX_MAX_WEIGHTS:
        raise InputError(f"{size / 2**30:.1f} GiB of weights do not fit in one ONNX file; export to .pt2")


def export(model: Model[Any], path: str | Path) -> float:
    """Write a model that maps float32 normalised images [batch, 3, size, size] to logits, for any batch size.

    The file takes its place only after it has been read back and has agreed with the original.

    Args:
        model: On any device and in any mode. It is left as it was.
        path: Its suffix chooses the format: `.onnx`, or `.pt2` for `torch.export`.

    Returns:
        The largest difference that the check saw, as a share of an image's largest logit.

    Raises:
        InputError: The format cannot be used.
        ExportError: The model cannot be traced or converted, or the result does not agree with it.
    """
    suffix = Path(path).suffix
    if suffix not in (".onnx", ".pt2"):
        raise InputError(f"the exported file's name must end in .onnx or .pt2, got {path}")
    if suffix == ".onnx":
        _check_onnx(model)
    write = _write_onnx if suffix == ".onnx" else _write_pt2
    model = copy.deepcopy(model).to("cpu", torch.float32).eval().requires_grad_(False)
    for weight in model.parameters():
        weight.data = weight.contiguous()  # `torch.export.save` cannot store channels-last weights
    with atomic_write(path) as partial, torch.autocast("cpu", enabled=False):
        partial.touch()  # a bad folder shows before the slow part
        try:
            exported = write(_trace(model), _header(model), partial)
        except (OSError, MemoryError):
            raise
        except Exception as error:  # torch and ONNX Runtime raise many unrelated kinds
            reason = str(error).strip().partition("\n")[0]
            raise ExportError(f"cannot export {model.spec.name}: {type(error).__name__}: {reason}") from error
        return check_agreement(model, exported)
