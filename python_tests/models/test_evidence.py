"""Each model's features, and the evidence that it supplies."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fgvc_fast

NAMES = {
    "osme_mamc": ["branch 1", "branch 2"],
    "cross_x": ["branch 1", "branch 2"],
    "cse": ["main", "secondary"],
    "nts_net": ["part 1", "part 2", "part 3", "part 4"],
    "bpr_rpn": ["part 1", "part 2", "part 3", "part 4"],
    "transfg": ["rollout", "selected patches"],
    "trs_deit": ["rollout", "selected patches"],
    "cal": ["mean attention", "attention 1", "attention 2", "attention 3"],
}
VARIANTS = [
    *[(name, {}, NAMES.get(name, ["Grad-CAM"])) for name in fgvc_fast.list_models()],
    ("plain", {"backbone": "test_vit"}, ["Grad-CAM"]),
    ("baran", {"head": "outer_product"}, ["Grad-CAM"]),
    ("cse", {"features": "secondary"}, ["secondary"]),
    ("cse", {"combine": "add"}, ["main", "secondary"]),
    ("trs_deit", {"selection": False}, ["rollout"]),
    ("cal", {"attention_maps": 1}, ["mean attention", "attention 1"]),
]
every_variant = pytest.mark.parametrize(("name", "options", "shown"), VARIANTS, ids=str)


@every_variant
def test_features_are_what_the_classifiers_see(tiny, name, options, shown):
    model, images, seen = tiny(name, 7, **options).eval(), torch.randn(2, 3, 64, 64), []
    features = model.features(images)
    for layer in model.modules():
        if isinstance(layer, nn.Linear) and layer.out_features == 7:
            layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model(images)
    assert_close(features, torch.cat(seen, 1))


@every_variant
def test_evidence_is_independent_of_the_batch_and_the_gradient_mode(tiny, name, options, shown, device):
    model = tiny(name, **options).eval().to(device)
    images, targets = torch.randn(3, 3, 64, 64, device=device), torch.arange(3, device=device)
    evidence = model.evidence(images, targets)
    assert [*evidence.maps, *evidence.boxes] == shown
    assert all(heat.shape == (3, 64, 64) and heat.min() >= 0 for heat in evidence.maps.values())
    assert all(parameter.grad is None for parameter in model.parameters())
    assert not any(layer._forward_hooks for layer in model.modules())

    model.requires_grad_(False)
    with torch.inference_mode():
        alone = model.evidence(images[1:2].clone(), targets[1:2].clone())
    for key, heat in evidence.maps.items():
        assert_close(alone.maps[key], heat[1:2], rtol=0, atol=1e-3 * heat.max().item())
    assert_close(alone.boxes, {key: boxes[1:2] for key, boxes in evidence.boxes.items()})
