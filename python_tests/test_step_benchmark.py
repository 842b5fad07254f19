import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import convolutions
from benchmarks.steps import measure, report
from benchmarks.steps.literal import literal_copy, literal_ops


@pytest.mark.parametrize("name", ["baran", "bpr_rpn", "cal", "cse", "trs_deit"])
def test_the_literal_models_have_our_losses_and_gradients(name, tiny):
    ours = tiny(name).double()
    for parameter in ours.parameters():  # many start at zero, which would hide a difference
        parameter.data += 0.02 * torch.randn_like(parameter)
    images, targets = torch.randn(4, 3, 64, 64).double(), torch.tensor([0, 0, 1, 1])

    def results(model):
        torch.manual_seed(1)
        loss = model.train().objective()(images, targets).loss
        gradients = torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(model.parameters()))])
        return loss, gradients, model.eval()(images)

    literal = literal_copy(ours)
    expected = results(ours)
    with literal_ops():
        for actual, truth in zip(results(literal), expected, strict=True):
            assert (actual - truth).norm() < 1e-3 * truth.norm()  # the baselines' crops are in float32


def test_a_record_has_every_figure(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda module, **_: module)
    monkeypatch.setattr(measure, "has_kernel", lambda _: False)
    settings = {"model": "plain", "backbone": "resnet18", "image_size": 32, "batch_size": 2, "device": "cpu"}
    record = measure.measure(settings)
    report.set_floors([record], 1.0)
    assert record["inference"]["floor"] == pytest.approx(2 * 2 * 1.82e9 / 49, rel=0.02)  # 1.82 GMAC at 224 pixels
    assert 2.9 < record["training"]["floor"] / record["inference"]["floor"] < 3
    assert list(record["training"]["phases"]) == ["forward", "backward", "optimizer"]
    for mode in ("training", "inference"):
        assert {line.count("|") for line in report.table([record], mode).splitlines()} in ({8}, {9})


def test_the_floor_counts_winograds_products():
    x, tiled, strided = (
        torch.zeros(1, 32, 8, 8),
        torch.zeros(32, 32, 3, 3, requires_grad=True),
        torch.zeros(64, 32, 3, 3),
    )
    with FlopCounterMode(display=False, custom_mapping=measure._convolution_formulas(winograd=True)) as counter:
        F.conv2d(F.conv2d(x, tiled, padding=1), strided, stride=2, padding=1).sum().backward()
    assert counter.get_total_flops() == 2 * 2 * (16 * 16 * 32 * 32 + 16 * 9 * 32 * 64)  # each has one gradient


def test_the_convolution_benchmark_checks_its_sides(monkeypatch):
    monkeypatch.setattr(convolutions.machine, "matrix_rate", lambda *_: 1.0)
    monkeypatch.setattr(convolutions.machine, "copy_rate", lambda *_: 1e9)
    monkeypatch.setattr(convolutions, "ROTATED_BYTES", 0)
    layer = convolutions.Layer(1, 32, 32, 4, 3)
    record = convolutions.measure(layer, "float32")
    assert record["floor"] == pytest.approx(3 * 2 * 4 * 16 * 32 * 32)
    assert "| float32 | 3×3 | 1 |" in convolutions.table([record])
    monkeypatch.setattr(convolutions.ops, "conv2d", lambda *arguments: 2 * F.conv2d(*arguments))
    with pytest.raises(AssertionError, match="differs from torch's"):
        convolutions.measure(layer, "float32")
