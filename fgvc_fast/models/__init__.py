"""The methods: one file each, holding its network and its objective."""

# Importing a method's file registers it.
from fgvc_fast.models import (  # noqa: F401
    baran,
    bcnn,
    cal,
    cross_x,
    cse,
    mc_loss,
    nts_net,
    osme_mamc,
    plain,
    se,
    transfg,
    trs_deit,
)
from fgvc_fast.models.base import Model, Objective, Options, Spec, Step
from fgvc_fast.models.evidence import Branches, Evidence
from fgvc_fast.models.registry import create_model, list_models, model_class, register
from fgvc_fast.models.saved import load, save

__all__ = [
    "Branches",
    "Evidence",
    "Model",
    "Objective",
    "Options",
    "Spec",
    "Step",
    "create_model",
    "list_models",
    "load",
    "model_class",
    "register",
    "save",
]
