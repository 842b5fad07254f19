"""Recipes: settings as data.

A recipe is a YAML list of rules, applied in order. A rule's `set` holds fields of `TrainConfig`, and applies if each
fact under `when` matches one of its shell patterns. The facts are:

    model      the model's name
    dataset    builtin, cub, cars, dogs, aircraft, flowers or other
    backbone   the backbone named so far, by the user or an earlier rule, or "unset"
    weights    the full timm name of the pretrained weights, or "none" when training from scratch
"""

from collections.abc import Mapping
from dataclasses import asdict
from fnmatch import fnmatchcase
from importlib.resources import files
from typing import Any

import yaml

from fgvc_fast.config import TrainConfig
from fgvc_fast.models import model_class
from fgvc_fast.models.backbones import full_name
from fgvc_fast.validation import InputError, build_settings

SGD_WEIGHT_DECAY = 5e-4  # for a user who switches an AdamW recipe to SGD


def merge(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """The settings `base`, with those of `over` in their place, option by option."""
    return {**base, **over, "options": {**base.get("options", {}), **over.get("options", {})}}


def _backbone(settings: Mapping[str, Any]) -> str:
    return full_name(settings.get("backbone") or model_class(settings["model"]).default_backbone)


def _applies(rule: Mapping[str, Any], settings: Mapping[str, Any]) -> bool:
    facts = {
        "model": settings["model"],
        "dataset": settings["dataset"],
        "backbone": settings.get("backbone") or "unset",
        "weights": _backbone(settings) if settings.get("pretrained", TrainConfig.pretrained) else "none",
    }
    conditions = rule.get("when", {}).items()
    return all(any(fnmatchcase(facts[fact], pattern) for pattern in patterns) for fact, patterns in conditions)


def resolve(given: Mapping[str, Any], dataset: str) -> TrainConfig:
    """Complete the user's settings from their recipe. `dataset` is what the data's layout says they are."""
    asked = build_settings(TrainConfig, given, "setting")
    given = {name: getattr(asked, name) for name in given} | {"model": asked.model, "dataset": asked.dataset or dataset}
    if asked.backbone is None:
        given.pop("backbone", None)

    recipe: dict[str, Any] = {}
    for rule in yaml.safe_load(files(__name__).joinpath(f"{asked.recipe}.yaml").read_text(encoding="utf-8")):
        if _applies(rule, merge(recipe, given)):
            recipe = merge(recipe, rule["set"])

    optimizer = recipe.get("optimizer", TrainConfig.optimizer)
    if given.get("optimizer", optimizer) != optimizer:
        if "lr" not in given:
            raise InputError(f"the recipe's learning rates are for {optimizer}; give lr for {asked.optimizer}")
        recipe |= {
            "head_lr": None,
            "weight_decay": SGD_WEIGHT_DECAY if asked.optimizer == "sgd" else TrainConfig.weight_decay,
        }
    settings = merge(recipe, given)
    options = build_settings(model_class(asked.model).options_type, settings["options"], f"{asked.model} option")
    settings |= {"backbone": _backbone(settings), "options": asdict(options)}
    return build_settings(TrainConfig, settings, "setting")
