"""The saved model: one safetensors file whose header says how to rebuild it. Loading runs no code from it."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import timm

from fgvc_fast import __version__
from fgvc_fast.data import Preprocessing
from fgvc_fast.files import atomic_write
from fgvc_fast.models.base import Model
from fgvc_fast.models.registry import create_model
from fgvc_fast.validation import InputError, build_settings

HEADER_KEY = "fgvc_fast"
FORMAT_VERSION = 1


def _stored_names(model: Model[Any]) -> dict[str, str]:
    """The name under which each entry of the state is stored. A shared tensor is stored once, under its first."""
    first: dict[int, str] = {}
    return {name: first.setdefault(id(tensor), name) for name, tensor in model.state_dict(keep_vars=True).items()}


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
    state = model.state_dict()
    weights = {name: state[name].contiguous() for name in _stored_names(model).values()}
    with atomic_write(path) as partial:
        partial.write_bytes(safetensors.torch.save(weights, {HEADER_KEY: json.dumps(header, default=str)}))


def load(path: str | Path) -> Model[Any]:
    """Rebuild a saved model, on the CPU and in eval mode, with its `classes` and `preprocessing`."""
    try:
        with safetensors.safe_open(Path(path).expanduser(), "pt") as file:
            header = json.loads((file.metadata() or {})[HEADER_KEY])
            weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
        if header["format_version"] > FORMAT_VERSION:
            raise InputError(f"its format {header['format_version']} is newer than this fgvc_fast reads; upgrade")
        model = create_model(
            header["model"],
            len(header["classes"]),
            backbone=header["backbone"],
            pretrained=False,
            image_size=header["image_size"],
            **header["options"],
        )
        model.classes = header["classes"]
        model.preprocessing = build_settings(Preprocessing, header["preprocessing"], "preprocessing field")
        model.load_state_dict(weights | {name: weights[key] for name, key in _stored_names(model).items()})
    except KeyError as error:
        raise InputError(f"{path} is not a saved fgvc_fast model: it lacks {error}") from None
    except (OSError, ValueError, TypeError, RuntimeError, safetensors.SafetensorError) as error:
        raise InputError(f"cannot load model {path}: {error}") from error
    return model.eval()
