"""Each model's features, and the evidence that it supplies."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fgvc_fast
from fgvc_fast.models import Model, evidence
from fgvc_fast.models.evidence import enlarge, grad_cam
from fgvc_fast.validation import InputError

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
    batch = model.evidence(images, targets)
    assert [*batch.maps, *batch.boxes] == shown
    assert all(heat.shape == (3, 64, 64) and heat.min() >= 0 for heat in batch.maps.values())
    assert all(parameter.grad is None for parameter in model.parameters())
    assert not any(layer._forward_hooks for layer in model.modules())

    model.requires_grad_(False)
    with torch.inference_mode():
        alone = model.evidence(images[1:2].clone(), targets[1:2].clone())
    for key, heat in batch.maps.items():
        assert_close(alone.maps[key], heat[1:2], rtol=0, atol=1e-3 * heat.max().item())
    assert_close(alone.boxes, {key: boxes[1:2] for key, boxes in batch.boxes.items()})


def class_activation_map(weights, feature_map, images):
    """What Grad-CAM comes to where the logit is `weights` [B, C] times the map's mean."""
    cells = feature_map[0, 0].numel()
    return enlarge(torch.einsum("bc,bchw->bhw", weights, feature_map) / cells, images).relu()


def test_grad_cam_of_a_linear_head_is_its_class_activation_map(tiny):
    model, images, targets = tiny("plain").eval(), torch.randn(5, 3, 96, 160), torch.arange(5)
    expected = class_activation_map(model.classifier.weight, model.backbone.forward_features(images), images)
    assert expected.any()
    assert_close(model.evidence(images, targets).maps["Grad-CAM"], expected)


def test_each_branch_shows_only_its_own_share_of_the_logit(tiny):
    model, images, targets = tiny("osme_mamc").eval(), torch.randn(5, 3, 96, 96), torch.arange(5)
    model.gates.w2.data.zero_()  # the gates no longer depend on the map
    maps = model.evidence(images, targets).maps
    for heat, embedding, gate in zip(maps.values(), model.embeddings, model.gates.b2.sigmoid(), strict=True):
        weights = model.classifier.weight @ embedding.weight * gate
        assert heat.any()
        assert_close(heat, class_activation_map(weights, model.backbone(images)[0], images), atol=1e-7, rtol=1e-3)


def test_both_of_barans_streams_count(tiny):
    model, images, targets = tiny("baran").eval(), torch.randn(5, 3, 64, 64), torch.arange(5)
    both = model.evidence(images, targets).maps["Grad-CAM"]
    first, second = (grad_cam(model, images, targets, [stream]).maps["Grad-CAM"] for stream in model.backbone)
    positive = (first > 0) & (second > 0)
    assert positive.any()
    assert_close(both[positive], (first + second)[positive])


@pytest.mark.parametrize(
    ("backbone", "cells"),
    [("test_vit", 6), ("test_vit2", 6), ("test_vit3", 6), ("test_mambaout", 3), ("test_convnext", 3)],
)
def test_grad_cam_finds_the_grid_of_tokens_and_of_channels_last_maps(tiny, backbone, cells, monkeypatch):
    model, grids = tiny("plain", backbone=backbone, image_size=96).eval(), []
    monkeypatch.setattr(evidence, "enlarge", lambda maps, images: grids.append(maps) or maps)
    model.evidence(torch.randn(1, 3, 96, 96), torch.tensor([0]))
    assert [grid.shape for grid in grids] == [(1, cells, cells)]
    assert grids[0].all()


class Brightness(Model):
    """A user's method with no timm network and no `features`: its logits are the mean colours of the image."""

    def __init__(self, spec, options, backbone):
        super().__init__(spec, options)
        self.backbone = backbone

    def forward(self, images):
        return self.backbone(images).unflatten(1, (3, -1)).flatten(2).mean(2)


def test_grad_cam_leaves_cold_the_patches_that_the_class_token_ignores(tiny):
    model, images = tiny("plain", backbone="test_vit").eval(), torch.randn(1, 3, 64, 64).expand(5, -1, -1, -1)
    heard = torch.arange(17)[:, None] <= 4  # the class token and the top row of patches
    model.backbone.blocks[-1].attn.register_forward_pre_hook(lambda _, inputs: inputs[0] * heard)
    heat = model.evidence(images, torch.arange(5)).maps["Grad-CAM"]
    assert heat[:, :8].any()
    assert not heat[:, 24:].any()


def test_a_new_method_gets_grad_cam_or_is_told_what_it_lacks(tiny):
    plain, images = tiny("plain"), torch.zeros(1, 3, 64, 64)
    images[0, 0, :8, :8] = images[0, 1, 16:24, 40:48] = 1
    heat = Brightness(plain.spec, plain.options, nn.AvgPool2d(8)).evidence(images, torch.tensor([1])).maps["Grad-CAM"]
    assert (heat[0] == heat.max()).nonzero().tolist() == [[19, 43], [19, 44], [20, 43], [20, 44]]
    with pytest.raises(InputError, match="no feature map"):
        Brightness(plain.spec, plain.options, nn.Flatten()).evidence(images, torch.tensor([1]))


@pytest.mark.parametrize("name", ["transfg", "trs_deit"])
def test_rollout_peaks_at_the_centre_of_the_selected_patch(tiny, name, monkeypatch):
    model, images = tiny(name).eval(), torch.randn(1, 3, 70, 100)  # the patches stop short of both edges
    prefix, columns = model.backbone.prefix.shape[1], (100 - 16) // model.backbone.stride + 1

    def planted(queries, keys, **_):
        rollout = torch.zeros(queries[0].shape[:3])
        rollout[..., :prefix], rollout[..., prefix + columns + 3] = 9, 1  # row 1, column 3
        return rollout

    monkeypatch.setattr(fgvc_fast.ops, "attention_rollout", planted)
    shown, stride = model.evidence(images, torch.tensor([0])), model.backbone.stride
    assert shown.boxes["selected patches"][0, 0].tolist() == [3 * stride, stride, 3 * stride + 16, stride + 16]
    heat = shown.maps["rollout"][0]
    peak = (heat > 0.999 * heat.max()).nonzero() + 0.5
    assert peak.mean(0).tolist() == [stride + 8, 3 * stride + 8]
