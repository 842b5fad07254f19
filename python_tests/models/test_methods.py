"""What is particular to each method."""

import copy
from dataclasses import replace

import pytest
import timm
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fgvc_fast
from fgvc_fast.models import cal, save
from fgvc_fast.models.backbones import BackboneSpec, ConvBackbone
from fgvc_fast.models.nts_net import insert_eca
from fgvc_fast.models.transformer import SelectiveTransformer
from fgvc_fast.validation import InputError

TARGETS = torch.tensor([0, 0, 3])


@pytest.fixture
def images():
    return torch.randn(3, 3, 64, 64)


def at_paper_size(name, **options):
    with torch.device("meta"):
        return fgvc_fast.create_model(name, 200, pretrained=False, **options)


def test_shapes_are_the_papers():
    assert at_paper_size("cse").classifier.in_features == 8192
    assert [fc.in_features for fc in at_paper_size("cross_x").classifiers] == [4096, 2048, 2048]
    assert at_paper_size("osme_mamc", grid="full").embeddings[0].in_features == 2048 * 14 * 14
    assert at_paper_size("nts_net").classifier.in_features == 10240
    assert at_paper_size("transfg").backbone.positions.shape[2:] == (37, 37)
    assert at_paper_size("trs_deit").backbone.prefix.shape == (1, 2, 768)
    for name, shape in [("bcnn", (512, 28)), ("cal", (2048, 28))]:
        backbone = at_paper_size(name).backbone
        assert (*backbone.channels, backbone.grid) == shape
    stream = at_paper_size("baran", resnext29=True).backbone[0]
    assert (*stream.channels, stream.grid, len(stream.residual_blocks())) == (1024, 28, 9)


def test_cse_follows_the_papers_equations(tiny, images):
    model = tiny("cse").eval()

    def complementary(gates, u):
        def gate(p, x):
            hidden = F.linear(x.mean((2, 3)), gates.w1[p], gates.b1[p]).relu()
            return F.linear(hidden, gates.w2[p], gates.b2[p]).sigmoid()[..., None, None]

        main = gate(0, u) * u
        return main, gate(1, u - main) * (u - main)

    shallow, deep = map(complementary, model.gates, model.backbone(images))
    fused = [fuse(s, d) for fuse, s, d in zip(model.fusions, shallow, deep, strict=True)]
    pooled = [x.mean((2, 3)) for x in shallow] + [x.amax((2, 3)) for x in deep] + [x.mean((2, 3)) for x in fused]
    assert_close(model(images), model.classifier(torch.cat(pooled, 1)))


@pytest.mark.parametrize("backbone", ["resnet10t", "resnet14t"])
def test_cross_x_with_open_gates_pools_the_backbones_own_maps(tiny, images, backbone):
    model = tiny("cross_x", backbone=backbone).eval()
    for block in model.gated:
        block.gates.b2.data.fill_(1e3)
    (deep, shallow, _), maps = model.levels(images)[0], model.backbone(images)
    assert_close(shallow[:, 1], maps[0].amax((2, 3)))
    assert_close(deep[:, 0], maps[1].mean((2, 3)))


def test_mc_loss_is_the_papers_loss_plus_a_constant(tiny, images):
    model = tiny("mc_loss", channels=15, channel_mask=False, mc_weight=1.5).eval()
    features, logits = model.map_and_logits(images)
    groups = features.flatten(2).unflatten(1, (5, 3))
    discriminality = F.cross_entropy(groups.amax(2).mean(2), TARGETS)
    diversity = groups.softmax(3).amax(2).sum(2).mean()
    paper = F.cross_entropy(logits, TARGETS) + 1.5 * (discriminality - 10 * diversity)
    assert_close(model.objective()(images, TARGETS).loss, paper + 1.5 * 10 * 3)


@pytest.mark.parametrize("backbone", ["test_resnet", "seresnext26t_32x4d"])
def test_eca_leaves_the_backbones_function_unchanged(tiny, images, backbone):
    network = tiny("se", backbone=backbone).backbone.eval()
    before = network(images)
    insert_eca(network)
    assert_close(network(images), before)


def test_nts_losses_ignore_padded_proposals(tiny, images):
    # At a threshold of 0 the first pick suppresses every other anchor.
    padded = tiny("nts_net", nms_threshold=0.0, parts=1).eval()
    single = tiny("nts_net", proposals=1, parts=1).eval()
    single.load_state_dict(padded.state_dict())
    assert padded.propose(images, 6)[1].valid.sum(1).tolist() == [1, 1, 1]
    assert_close(padded.objective()(images, TARGETS).losses, single.objective()(images, TARGETS).losses)


def test_crops_share_the_backbones_weights_but_not_its_statistics(tiny, images, tmp_path):
    model = tiny("nts_net")
    alone = copy.deepcopy(model.backbone)
    alone(images)
    model.objective()(images, TARGETS)
    assert_close(model.backbone.state_dict(), alone.state_dict())
    save(model, tmp_path / "model")
    loaded = fgvc_fast.load(tmp_path / "model")
    assert set(loaded.crop_backbone.parameters()) == set(loaded.backbone.parameters())
    assert not torch.equal(loaded.crop_backbone.net.bn1.running_var, loaded.backbone.net.bn1.running_var)


def test_the_ranking_loss_trains_only_the_proposal_net(tiny, images):
    model, outputs = tiny("bpr_rpn"), []
    objective = model.objective()
    objective.ranking.register_forward_hook(lambda _, inputs, loss: outputs.append(loss))
    objective(images, TARGETS)
    outputs[0].backward()
    trained = {name.split(".")[0] for name, parameter in model.named_parameters() if parameter.grad is not None}
    assert trained == {"proposal_net"}


@pytest.mark.parametrize("backbone", ["test_vit", "deit_tiny_distilled_patch16_224"])
def test_the_transformer_without_selection_is_timms(backbone):
    torch.manual_seed(0)
    original = timm.create_model(backbone, num_classes=0).eval()
    size, tokens = original.patch_embed.img_size[0], original.num_prefix_tokens
    torch.manual_seed(0)
    spec = BackboneSpec(backbone, False, size)
    ours = SelectiveTransformer(spec, distilled=tokens == 2, select=False, residual=0, bicubic=True).eval()
    images = torch.randn(1, 3, size, size)
    assert_close(ours(images), original.forward_features(images)[:, :tokens], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("name", "prefix", "stride"), [("transfg", 1, 12), ("trs_deit", 2, 16)])
def test_the_last_block_sees_the_prefix_and_the_patches_that_regions_reports(tiny, images, name, prefix, stride):
    model, seen = tiny(name).eval(), []
    model.backbone.blocks[-1].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model(images)
    model.backbone.selection, (boxes, _) = None, model.regions(images)
    model(images)
    selected, everything = seen
    patches = boxes[..., 1] // stride * model.backbone.positions.shape[3] + boxes[..., 0] // stride
    assert_close(selected[:, :prefix], everything[:, :prefix])
    assert_close(selected[:, prefix:], everything.take_along_dim(prefix + patches[..., None], 1))


@pytest.fixture
def teacher(tiny, tmp_path):
    model = tiny("cal", image_size=96).eval()
    model.classes = ["4", "3", "2", "1", "0"]
    model.preprocessing = replace(model.preprocessing, mean=(0.2, 0.3, 0.4), std=(0.1, 0.2, 0.3))
    save(model, tmp_path / "teacher.safetensors")
    return model, tmp_path / "teacher.safetensors"


@pytest.mark.parametrize("distillation", ["hard", "soft"])
def test_the_teacher_is_frozen_and_gets_its_own_preprocessing_and_class_order(tiny, teacher, distillation):
    original, path = teacher
    student = tiny("trs_deit", teacher=path, distillation=distillation)
    objective = student.objective().train()
    pixels = torch.rand(3, 3, 64, 64) * 255
    images = student.preprocessing.normalizer()(pixels)
    expected = original(original.preprocessing.normalizer()(F.interpolate(pixels, 96, mode="bilinear")))
    assert_close(objective.teacher(images), expected.flip(1), rtol=1e-3, atol=1e-3)

    torch.compiler.reset()
    step = torch.compile(objective, fullgraph=True, backend="eager")(images, TARGETS)
    step.loss.backward()
    assert "distillation" in step.losses
    assert objective.notes == []
    assert all(parameter.grad is None for parameter in objective.teacher.parameters())
    assert_close(objective.teacher.model.state_dict(), original.state_dict(), check_stride=False)


def test_a_student_loads_without_its_teacher(tiny, teacher, tmp_path, images):
    student = tiny("trs_deit", teacher=teacher[1]).eval()
    save(student, tmp_path / "student.safetensors")
    teacher[1].unlink()
    assert_close(fgvc_fast.load(tmp_path / "student.safetensors")(images), student(images))


def test_a_teacher_of_other_classes_is_refused(tiny, teacher):
    with pytest.raises(InputError, match="only one of them has '5'"):
        tiny("trs_deit", 6, teacher=teacher[1]).objective()


def test_without_a_teacher_trs_deit_says_so(tiny):
    assert "no teacher" in tiny("trs_deit").objective().notes[0]


def test_cal_boxes_bound_the_attended_pixels_with_a_margin():
    attended = torch.zeros(1, 1, 100, 100, dtype=torch.bool)
    attended[0, 0, 5, 40] = attended[0, 0, 30, 95] = True
    assert cal.attention_boxes(attended, 0.1).tolist() == [[[30, 0, 100, 40]]]


@pytest.mark.parametrize(("value", "threshold"), [(0.0, 0.5), (1.0, 2.0), (torch.nan, 0.5)])
def test_cal_crops_the_whole_image_when_nothing_is_attended(images, value, threshold):
    assert_close(cal.attention_crop(images, torch.full((3, 1, 4, 4), value), threshold, 0.05), images)


def test_cal_centres_average_the_updates_of_a_repeated_label(tiny, images):
    model = tiny("cal")
    objective = model.objective()
    pooled = model.classify(*model.attend(images))[1].detach()
    step = objective(images, TARGETS)
    expected = torch.zeros_like(objective.centres)
    expected[0], expected[3] = 0.05 * pooled[:2].mean(0), 0.05 * pooled[2]
    assert_close(objective.centres, expected)
    assert step.losses["centre"].item() == pytest.approx(1, abs=1e-4)


def test_cal_multi_view_is_apart_from_the_single_view(tiny, images):
    assert tiny("cal").other_inference() == {}
    model = tiny("cal", test_views=8).eval()
    eight_views = model.other_inference()["8_views"]
    assert not torch.allclose(eight_views(images), model(images))
    assert_close(eight_views(images.flip(3)), eight_views(images))


def test_probing_a_backbone_leaves_its_statistics_alone():
    backbone = ConvBackbone(BackboneSpec("test_resnet", False, 64))
    assert backbone.net.training
    assert backbone.net.bn1.num_batches_tracked == 0
