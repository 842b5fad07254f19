"""Show versions, each op's back end, and the models."""

import dataclasses
from typing import Any

from fgvc_fast.config import TrainConfig


def run() -> None:
    from fgvc_fast import models, ops
    from fgvc_fast.engine.environment import versions
    from fgvc_fast.engine.runtime import Runtime

    def options(name: str) -> dict[str, Any]:
        model = models.model_class(name)
        return {"backbone": model.default_backbone, **dataclasses.asdict(model.options_type())}

    sections: dict[str, dict[str, Any]] = {
        "Versions": versions(),
        "Build": ops.build_info(),
        "Training defaults": Runtime.choose(TrainConfig()).describe(),
        "Back ends": ops.describe_backends(),
        "Models and their options": {name: options(name) for name in models.list_models()},
    }
    for title, rows in sections.items():
        print(title)
        for name, value in rows.items():
            text = ", ".join(f"{key}={item}" for key, item in value.items()) if isinstance(value, dict) else value
            print(f"  {name:<27} {text}")
