import dataclasses
import typing

import pytest

import fgvc_fast
from fgvc_fast.config import Phase, TrainConfig
from fgvc_fast.engine.optim import create_optimizer, lr_factor, phase_steps
from fgvc_fast.models import model_class
from fgvc_fast.recipes import resolve
from fgvc_fast.validation import InputError

DATASETS = typing.get_args(typing.get_args(typing.get_type_hints(TrainConfig)["dataset"])[0])


@pytest.mark.parametrize("recipe", ["default", "paper"])
@pytest.mark.parametrize("name", fgvc_fast.list_models())
def test_every_recipe_resolves_to_valid_settings_that_resolve_to_themselves(name, recipe):
    for dataset in DATASETS if recipe == "paper" else ("builtin", "other"):
        config = resolve({"model": name, "recipe": recipe, "pretrained": dataset != "other"}, dataset)
        assert config.options.keys() == {field.name for field in dataclasses.fields(model_class(name).options_type)}
        assert resolve(dataclasses.asdict(config), dataset) == config


def test_the_default_rate_follows_the_weights():
    def lr(**given):
        return resolve(given, "cub").lr

    assert lr(backbone="resnet50") == lr(backbone="resnet50.a1_in1k") > lr(backbone="resnet50.tv_in1k") == lr()
    assert lr(backbone="vit_small_patch16_224") <= lr() < lr(pretrained=False)


def test_the_builtin_data_download_nothing_unless_a_backbone_is_named():
    assert not any(resolve({"model": name}, "builtin").pretrained for name in fgvc_fast.list_models())
    assert resolve({"backbone": "resnet18"}, "builtin").pretrained


def test_the_user_overrides_the_recipe_option_by_option():
    given = {"model": "cross_x", "recipe": "paper", "dataset": "dogs", "epochs": 3, "options": {"fusion": True}}
    config = resolve(given, "other")
    assert (config.epochs, config.lr, config.optimizer) == (3, 0.001, "sgd")
    assert (config.options["fusion"], config.options["c3s_weights"]) == (True, (0.01, 0.01, 0))


def test_another_optimizer_does_not_inherit_the_recipes_rates():
    with pytest.raises(InputError, match="are for adamw; give lr for sgd"):
        resolve({"optimizer": "sgd"}, "cub")
    config = resolve({"optimizer": "sgd", "lr": 0.01}, "cub")
    assert (config.head_lr, config.weight_decay) == (None, 5e-4)


@pytest.mark.parametrize(
    ("settings", "factors"),
    [
        ({"schedule": "cosine", "warmup": 0.2}, {0: 0.05, 19: 1, 20: 1, 60: 0.5, 100: 0}),
        ({"schedule": "constant", "warmup": 0.2}, {0: 0.05, 20: 1, 99: 1}),
        ({"schedule": "step", "decay_every": 3}, {0: 1, 29: 1, 30: 0.1, 60: 0.01}),
        ({"schedule": "exponential", "decay_every": 2, "decay_factor": 0.81}, {0: 1, 10: 0.9, 20: 0.81}),
        ({"schedule": "milestones", "decay_at": (0.5, 0.75)}, {49: 1, 50: 0.1, 75: 0.01}),
    ],
)
def test_schedules(settings, factors):
    config = TrainConfig(**{"warmup": 0, **settings})
    actual = {step: lr_factor(step, config=config, steps=100, steps_per_epoch=10) for step in factors}
    assert actual == pytest.approx(factors)


def test_phases_share_every_step():
    assert phase_steps((Phase(55), Phase(25)), 80) == [range(55), range(55, 80)]
    assert phase_steps((Phase(), Phase(), Phase()), 10) == [range(3), range(3, 7), range(7, 10)]


def test_the_head_has_its_own_rate_and_adamw_spares_biases():
    model = fgvc_fast.create_model("se", 2, backbone="test_resnet", pretrained=False, image_size=64)
    optimizer = create_optimizer(model, TrainConfig(lr=1, head_lr=10, weight_decay=0.5), Phase(lr_scale=2))
    settings = {p: (group["lr"], group["weight_decay"]) for group in optimizer.param_groups for p in group["params"]}
    assert settings[model.backbone.net.bn1.weight] == (2, 0)
    assert settings[model.classifier.weight] == (20, 0.5)
    assert settings[model.classifier.bias] == (20, 0)
