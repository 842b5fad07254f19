"""Every back end against the methods' public implementations."""

import pytest
import torch

from fgvc_fast import ops

pytestmark = pytest.mark.with_reference


@pytest.fixture
def load(golden, kernel_device):
    def load(name):
        values = golden(name).items()
        return {key: v.to(kernel_device, torch.float32 if v.is_floating_point() else v.dtype) for key, v in values}

    return load


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=2e-5, atol=2e-6)


def assert_value_and_gradient(function, values):
    x = values["x"].requires_grad_()
    out = function(x)
    assert_close(out, values["out"])
    assert_close(torch.autograd.grad(out, x, values["grad_out"])[0], values["grad_x"])


def test_multi_excite(load):
    values = load("multi_excite")
    assert_value_and_gradient(lambda x: ops.multi_excite(x, *(values[k] for k in ("w1", "b1", "w2", "b2"))), values)


def test_bilinear_pool(load):
    assert_value_and_gradient(ops.bilinear_pool, load("bilinear_pool"))


def test_attention_pool(load):
    values = load("attention_pool")
    assert_value_and_gradient(lambda x: ops.bilinear_pool(values["attention"], x, eps=1e-6), values)


def test_mutual_channel_loss(load):
    values = load("mutual_channel_loss")
    x = values["x"].requires_grad_()
    terms = ops.mutual_channel_loss(x, values["target"], 5, mask=values["mask"])
    assert_close(terms, (values["discriminality"], values["diversity"]))
    assert_close(torch.autograd.grad(sum(terms), x)[0], values["grad_of_sum"])


def test_npair_loss(load):
    values = load("npair_loss")
    features = values["features"].requires_grad_()
    loss = ops.npair_loss(features, values["labels"], include_self=True)
    assert_close(loss, values["loss"])
    assert_close(torch.autograd.grad(loss, features)[0], values["grad"])


def test_anchor_nms(load):
    values = load("anchor_nms")
    assert torch.equal(ops.anchor_nms(values["scores"], values["boxes"], 6, 0.25), values["indices"])


def test_crop_regions(load):
    values = load("crop_regions")
    assert_close(ops.crop_regions(values["images"], values["boxes"], 7), values["out"])


def test_attention_rollout(load):
    values = load("attention_rollout")
    best = ops.attention_rollout(list(values["queries"]), list(values["keys"]))[..., 1:].max(2)
    assert torch.equal(best.indices, values["best_patch"])
    assert_close(best.values, values["best_value"])
