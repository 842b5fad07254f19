"""Models by name."""

from collections.abc import Callable
from typing import Any, TypeVar

from fgvc_fast.config import DEFAULT_IMAGE_SIZE
from fgvc_fast.models.backbones import BackboneSpec, full_name
from fgvc_fast.models.base import Model, Spec
from fgvc_fast.validation import build_settings, check_name, check_range

ModelClass = TypeVar("ModelClass", bound=type[Model[Any]])

_MODELS: dict[str, type[Model[Any]]] = {}


def register(name: str) -> Callable[[ModelClass], ModelClass]:
    """Class decorator that makes a model available under `name`."""

    def add(model: ModelClass) -> ModelClass:
        _MODELS[name] = model
        return model

    return add


def list_models() -> list[str]:
    """The names that `create_model` and `train` accept."""
    return sorted(_MODELS)


def model_class(name: str) -> type[Model[Any]]:
    """The class registered under `name`."""
    check_name("model", name, _MODELS)
    return _MODELS[name]


def create_model(
    name: str,
    num_classes: int,
    *,
    backbone: str | None = None,
    pretrained: bool = True,
    image_size: int = DEFAULT_IMAGE_SIZE,
    **options: Any,
) -> Model[Any]:
    """Build a model on a timm backbone, by default its paper's.

    `pretrained` downloads the backbone's weights. `options` are the fields of the model's `options_type`.
    """
    model = model_class(name)
    check_range(1, num_classes=num_classes)
    check_range(32, image_size=image_size)
    spec = Spec(name, num_classes, BackboneSpec(full_name(backbone or model.default_backbone), pretrained, image_size))
    return model(spec, build_settings(model.options_type, options, f"{name} option"))
