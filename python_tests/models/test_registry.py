"""What every registered model promises."""

import copy
import os

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fgvc_fast
from fgvc_fast.engine.compilation import compile_objective
from fgvc_fast.models import save
from fgvc_fast.recipes import resolve
from fgvc_fast.validation import InputError

every_model = pytest.mark.parametrize("name", fgvc_fast.list_models())

ABLATIONS = [
    ("cse", {"stages": 1}),
    ("cse", {"stages": 1, "complementary": False}),
    ("cse", {"features": "main"}),
    ("cse", {"features": "secondary"}),
    ("cse", {"fusion": False}),
    ("cse", {"combine": "add"}),
    ("cse", {"pooling": "avg"}),
    ("cse", {"pooling": "max"}),
    ("osme_mamc", {"branches": 1}),
    ("osme_mamc", {"mamc_weight": 0}),
    ("osme_mamc", {"grid": "full"}),
    ("osme_mamc", {"metric": "dot"}),
    ("osme_mamc", {"include_self": True}),
    ("cross_x", {"fusion": False}),
    ("cross_x", {"shallow_pool": "avg"}),
    ("cross_x", {"branches": 3}),
    ("mc_loss", {"pooling": "avg"}),
    ("mc_loss", {"channels": 15}),
    ("mc_loss", {"mc_weight": 0}),
    ("baran", {"cardinality": 8}),
    ("baran", {"split_attention": False}),
    ("baran", {"channel_mask": False}),
    ("baran", {"discriminality_weight": 0}),
    ("baran", {"diversity_weight": 0}),
    ("baran", {"head": "outer_product"}),
    ("bpr_rpn", {"ranking": "hinge"}),
    ("bpr_rpn", {"eca": False}),
    ("bpr_rpn", {"label_smoothing": 0}),
    ("bpr_rpn", {"parts": 5}),
    ("bpr_rpn", {"proposal_norm": True}),
    ("transfg", {"overlap": 0}),
    ("trs_deit", {"selection": False}),
    ("trs_deit", {"contrastive_weight": 0}),
    ("cal", {"last_stride": 2, "attention_maps": 4}),
]


def batch(count=4, size=64, device="cpu"):
    return torch.randn(count, 3, size, size, device=device), torch.arange(count, device=device) // 2


def seeded_step(objective, images, targets):
    torch.manual_seed(1)
    step = objective(images, targets)
    step.loss.backward()
    return step


def assert_same_gradients(actual, expected):
    actual, expected = (torch.cat([p.grad.flatten() for p in side.parameters()]) for side in (actual, expected))
    assert (actual - expected).norm() <= 1e-3 * expected.norm()


def test_the_thirteen_models_are_registered():
    names = "baran bcnn bpr_rpn cal cross_x cse mc_loss nts_net osme_mamc plain se transfg trs_deit"
    assert fgvc_fast.list_models() == names.split()


every_variant = pytest.mark.parametrize(
    ("name", "options"), [(name, {}) for name in fgvc_fast.list_models()] + ABLATIONS, ids=str
)


@every_variant
def test_every_parameter_gets_a_gradient(tiny, name, options, device):
    objective = tiny(name, **options).objective().to(device)
    step = seeded_step(objective, *batch(device=device))
    assert step.logits.shape == (4, 5)
    assert_close(step.loss.detach(), sum(step.losses.values()))
    assert [key for key, p in objective.named_parameters() if p.grad is None or not p.grad.isfinite().all()] == []


@pytest.mark.parametrize(("name", "options"), ABLATIONS, ids=str)
def test_each_ablation_changes_the_loss(tiny, name, options):
    losses = []
    for chosen in ({}, options):
        torch.manual_seed(0)
        images, targets = batch()
        losses.append(tiny(name, **chosen).objective()(images, targets).loss.item())
    assert losses[0] != losses[1]


@every_model
@pytest.mark.parametrize(("size", "count"), [(224, 3), (320, 1), (448, 1), (100, 1)])
def test_any_size_and_batch_in_mixed_precision_and_channels_last(tiny, name, size, count, device):
    model = tiny(name, image_size=size).to(device, memory_format=torch.channels_last)
    images, targets = batch(count, size, device)
    images = images.contiguous(memory_format=torch.channels_last)
    with torch.autocast(device, torch.bfloat16):
        step = model.objective().to(device)(images, targets)
    step.loss.backward()
    assert step.loss.dtype == torch.float32
    assert step.loss.isfinite()
    assert model.eval()(batch(count, 96, device)[0]).shape == step.logits.shape == (count, 5)


@every_model
def test_more_classes_than_the_backbone_has_channels(tiny, name):
    options = {"channels": None} if name == "baran" else {}
    assert tiny(name, 600, **options).objective()(*batch(2)).logits.shape == (2, 600)


@every_model
def test_evaluation_is_repeatable_and_independent_of_the_batch(tiny, name):
    model, (images, targets) = tiny(name).eval(), batch()
    logits = model(images)
    assert torch.equal(model(images), logits)
    assert_close(model(images[:1]), logits[:1], rtol=1e-4, atol=1e-4)
    assert_close(model.objective()(images, targets).logits, logits, rtol=1e-4, atol=1e-4)


class ForbidTransfers(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves((args, kwargs, out)) if isinstance(leaf, torch.Tensor) and leaf.ndim]
        assert len({tensor.device for tensor in tensors}) <= 1, f"{function} moves data between host and device"
        return out


@every_model
def test_a_step_never_waits_for_the_device(tiny, name):
    # Meta tensors hold no values, so `.item()`, boolean indexing and branching on data all raise.
    objective, (images, targets) = tiny(name).objective().to("meta"), batch(device="meta")
    with ForbidTransfers():
        step = objective(images, targets)
        step.loss.backward()
    assert step.loss.is_meta


@every_model
def test_the_objective_compiles_once_into_one_graph_that_matches_eager(tiny, name, device):
    eager = tiny(name).objective().to(device)
    traced = copy.deepcopy(eager)
    torch.compiler.reset()
    compiled = torch.compile(traced, fullgraph=True, dynamic=False, backend="aot_eager")
    for stance in ("default", "fail_on_recompile"):
        images, targets = batch(device=device)
        with torch.compiler.set_stance(stance):
            step = seeded_step(compiled, images, targets)
        assert_close(step.losses, seeded_step(eager, images, targets).losses, rtol=1e-4, atol=1e-4)
    assert_same_gradients(traced, eager)
    assert_close(traced.state_dict(), eager.state_dict(), rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(
    not (torch.cuda.is_available() or "FGVC_FAST_TEST_INDUCTOR" in os.environ),
    reason="a minute a model on a CPU: set FGVC_FAST_TEST_INDUCTOR",
)
@pytest.mark.parametrize(
    ("name", "options"), [(name, {}) for name in fgvc_fast.list_models()] + [("cse", {"pooling": "max"})], ids=str
)
def test_inductor_in_bfloat16_gives_finite_gradients(tiny, name, options):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    objective, (images, targets) = tiny(name, **options).objective(), batch(device=device)
    objective.to(device, memory_format=torch.channels_last)
    with torch.autocast(device, torch.bfloat16):
        step = compile_objective(objective)(images.contiguous(memory_format=torch.channels_last), targets)
    step.loss.backward()
    assert [key for key, parameter in objective.named_parameters() if not parameter.grad.isfinite().all()] == []


@every_model
def test_the_papers_backbone_takes_a_step_at_448_pixels(name):
    config = resolve({"model": name, "recipe": "paper"}, "cub")
    with torch.device("meta"):  # shapes only
        model = fgvc_fast.create_model(name, 200, backbone=config.backbone, pretrained=False, **config.options)
        step = model.objective()(*batch(2, 448, "meta"))
    assert step.logits.shape == (2, 200)


@every_model
def test_fused_and_reference_back_ends_agree(tiny, name, device):
    fused, (images, targets) = tiny(name).objective().to(device), batch(device=device)
    reference = copy.deepcopy(fused)
    with torch.backends.cudnn.flags(enabled=False):  # TF32 convolutions would magnify the last bit
        with fgvc_fast.use_backend("cpu" if device == "cpu" else "auto"):
            step = seeded_step(fused, images, targets)
        with fgvc_fast.use_backend("reference"):
            assert_close(step.losses, seeded_step(reference, images, targets).losses, rtol=1e-4, atol=1e-4)
    assert_same_gradients(fused, reference)


@every_model
def test_save_and_load(tiny, name, tmp_path):
    model, (images, targets) = tiny(name).to(memory_format=torch.channels_last), batch()
    model.classes = ["F/A-18", "信天翁", "a b", "007", "NA"]
    model.objective()(images, targets)  # moves the running statistics
    save(model, tmp_path / "model.safetensors")
    loaded = fgvc_fast.load(tmp_path / "model.safetensors")
    assert not loaded.training
    assert (loaded.classes, loaded.options, loaded.preprocessing) == (model.classes, model.options, model.preprocessing)
    assert_close(loaded(images), model.eval()(images), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "backbone"),
    [
        *[(name, "test_vit") for name in ("se", "osme_mamc", "cse", "cross_x", "bcnn", "mc_loss", "nts_net", "cal")],
        ("transfg", "test_resnet"),
        ("trs_deit", "test_vit2"),  # no class token
        ("cross_x", "test_convnext"),
        ("bpr_rpn", "test_efficientnet"),
        ("baran", "test_resnet"),
    ],
)
def test_an_unsuitable_backbone_is_refused_by_name(name, backbone):
    with pytest.raises(InputError, match=f"backbone '{backbone}.* does not suit"):
        fgvc_fast.create_model(name, 5, backbone=backbone, pretrained=False, image_size=64)


@pytest.mark.parametrize("name", ["plain", "se", "osme_mamc", "cse", "bcnn", "mc_loss", "nts_net", "cal"])
@pytest.mark.parametrize("backbone", ["test_convnext", "test_efficientnet"])
def test_other_convolutional_families_work(tiny, name, backbone):
    model = tiny(name, backbone=backbone)
    seeded_step(model.objective(), *batch())
    assert [key for key, parameter in model.named_parameters() if parameter.grad is None] == []


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("bpr_rnp", {}, "try bpr_rpn"),
        ("cse", {"backbone": "resnet81"}, "try .*resnet18"),
        ("cse", {"backbone": "resnet18.a1_in1"}, "try resnet18.a1_in1k"),
        ("cse", {"poolng": "max"}, "try pooling"),
        ("cse", {"pooling": "mean"}, "Got value: mean"),
        ("cse", {"pooling": None}, "'pooling' needs a value"),
        ("cse", {"stages": 1, "combine": "add"}, "needs stages=2"),
        ("nts_net", {"parts": 7}, "parts must be between 1 and 6, got 7"),
        ("mc_loss", {"backbone": "test_resnet", "channels": 3}, "at least the 5 classes"),
        ("baran", {"cardinality": 8, "pretrained": True}, "set pretrained=false"),
    ],
)
def test_mistakes_are_named(name, arguments, message):
    with pytest.raises(InputError, match=message):
        fgvc_fast.create_model(name, 5, **{"pretrained": False, **arguments})
