"""Fast, trustworthy training of fine-grained image classifiers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fgvc_fast import data, models, nn, ops
    from fgvc_fast.engine import evaluate, train
    from fgvc_fast.explanation import explain
    from fgvc_fast.inference import embed, export, iter_predictions, predict
    from fgvc_fast.models import create_model, list_models, load
    from fgvc_fast.ops import use_backend

__version__ = "0.1.0"
__all__ = [
    "__version__",
    "create_model",
    "data",
    "embed",
    "evaluate",
    "explain",
    "export",
    "iter_predictions",
    "list_models",
    "load",
    "models",
    "nn",
    "ops",
    "predict",
    "train",
    "use_backend",
]

# Names load on first use: torch and timm take seconds to import, and `--help` needs neither.
_HOMES = {
    "create_model": "models",
    "embed": "inference",
    "evaluate": "engine",
    "explain": "explanation",
    "export": "inference",
    "iter_predictions": "inference",
    "list_models": "models",
    "load": "models",
    "predict": "inference",
    "train": "engine",
    "use_backend": "ops",
}


def __getattr__(name: str) -> Any:
    if name in ("data", "models", "nn", "ops"):
        return import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
