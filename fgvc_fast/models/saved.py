"""The saved model: one safetensors file whose header says how to rebuild it. Loading runs no code from it."""

import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import timm
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fgvc_fast import __version__
from fgvc_fast.data import Preprocessing
from fgvc_fast.files import atomic_write
from fgvc_fast.models.base import Model
from fgvc_fast.models.registry import create_model
from fgvc_fast.validation import InputError, build_settings, check_format

MODEL_FILE = "model.safetensors"  # in a run's folder
HEADER_KEY = "fgvc_fast"
FORMAT_VERSION = 1


def _stored_names(module: nn.Module) -> dict[str, str]:
    """The name under which each entry of the state is stored. A shared tensor is stored once, under its first."""
    first: dict[int, str] = {}
    return {name: first.setdefault(id(tensor), name) for name, tensor in module.state_dict(keep_vars=True).items()}


def distinct_state(module: nn.Module) -> dict[str, Tensor]:
    """The module's state, with each shared tensor once."""
    state = module.state_dict()
    return {name: state[name] for name in _stored_names(module).values()}


def load_distinct_state(module: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Load what `distinct_state` gave. Missing, surplus or misshapen tensors raise `KeyError` or `ValueError`."""
    try:
        module.load_state_dict({**state, **{name: state[key] for name, key in _stored_names(module).items()}})
    except RuntimeError as error:
        raise ValueError(str(error)) from error


def write_tensors(path: str | Path, tensors: Mapping[str, Tensor], key: str, header: Mapping[str, Any]) -> None:
    """Write a safetensors file with a JSON header under the metadata `key`. It appears whole or not at all."""
    contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
    with atomic_write(path) as partial:
        partial.write_bytes(safetensors.torch.save(contiguous, {key: json.dumps(header, default=str)}))


def read_tensors(path: Path, key: str, newest_format: int) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The header and the mapped tensors of a file that `write_tensors` wrote."""
    with safetensors.safe_open(path, "pt") as file:
        header = json.loads((file.metadata() or {})[key])
        check_format(header, newest_format)
        return header, {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)


def save(model: Model[Any], path: str | Path) -> None:
    """Write weights, options, class names and preprocessing. The file appears whole or not at all."""
    header = {
        "format_version": FORMAT_VERSION,
        "library_version": __version__,
        "timm_version": timm.__version__,
        "model": model.spec.name,
        "backbone": model.spec.backbone.name,
        "image_size": model.spec.backbone.image_size,
        "options": asdict(model.options),  # all of them, so that a later change of default cannot alter the model
        "classes": model.classes,
        "preprocessing": asdict(model.preprocessing),
    }
    write_tensors(path, distinct_state(model), HEADER_KEY, header)


class _SkipRandomWeights(TorchFunctionMode):
    """Leaves new parameters unfilled: drawing them takes longer than loading the weights that replace them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        target = args[0] if args else kwargs.get("tensor")
        if isinstance(target, nn.Parameter) and func.__name__ in ("uniform_", "normal_", "kaiming_uniform_", "erfinv_"):
            return target
        return func(*args, **kwargs)


def _rebuild(header: Mapping[str, Any]) -> Model[Any]:
    backbone = str(header["backbone"])
    architecture, _ = timm.models.split_model_name_tag(backbone)
    # The tag names the weights that training started from, which the installed timm need not know.
    known = backbone in timm.list_models(f"{architecture}.*", include_tags=True)
    with _SkipRandomWeights():
        model = create_model(
            header["model"],
            len(header["classes"]),
            backbone=backbone if known else architecture,
            pretrained=False,
            image_size=header["image_size"],
            **header["options"],
        )
    model.spec = replace(model.spec, backbone=replace(model.spec.backbone, name=backbone))
    model.classes = header["classes"]
    model.preprocessing = build_settings(Preprocessing, header["preprocessing"], "preprocessing field")
    return model


def model_file(path: str | Path) -> Path:
    """The saved model that `path` means: itself, or the one in it if it is a run's folder."""
    path = Path(path).expanduser()
    return path / MODEL_FILE if path.is_dir() else path


def load(path: str | Path) -> Model[Any]:
    """Rebuild a saved model, or a run folder's: on the CPU and in eval mode, with its `classes` and `preprocessing`."""
    try:
        header, weights = read_tensors(model_file(path), HEADER_KEY, FORMAT_VERSION)
        model = _rebuild(header)
        load_distinct_state(model, weights)
    except KeyError as error:
        raise InputError(f"{path} is not a saved fgvc_fast model: it lacks {error}") from None
    except (OSError, ValueError, TypeError, RuntimeError, safetensors.SafetensorError) as error:
        raise InputError(f"cannot load model {path}: {error}") from error
    return model.eval()
