"""Every model on CUDA tensors that hold no values. None of this is a run on a GPU."""

import pytest
import torch

import fgvc_fast
from benchmarks import compile_kernels
from benchmarks.absent_gpu import on_fake_cuda
from fgvc_fast.engine.scoring import Verdicts, procedures_of
from fgvc_fast.models import save
from fgvc_fast.nn import fuse_blocks
from fgvc_fast.recipes import resolve


def use(objective, dtype):
    """Trains and evaluates as the trainer does, under CUDA's autocast, whose rules are not the CPU's."""
    with on_fake_cuda(objective.to(memory_format=torch.channels_last), dtype):
        images = torch.empty(4, 3, 64, 64, device="cuda", memory_format=torch.channels_last)
        targets = torch.zeros(4, dtype=torch.int64, device="cuda")
        step = objective(images.to(dtype), targets)
        assert (step.loss.device.type, step.loss.dtype, step.loss.requires_grad) == ("cuda", torch.float32, True)
        with torch.no_grad():
            for procedure in procedures_of(objective.model.eval()).values():
                assert Verdicts.of(procedure(images), targets).place.shape == (4,)


@pytest.mark.parametrize("name", fgvc_fast.list_models())
def test_no_model_uses_a_host_tensor_or_waits_for_a_value(tiny, name):
    use(tiny(name, **({"test_views": 2} if name == "cal" else {})).objective(), torch.bfloat16)


def test_nor_do_fused_blocks_float16_or_a_teacher(tiny, tmp_path):
    use(fuse_blocks(tiny("bpr_rpn").objective()), torch.float16)
    save(tiny("plain", image_size=96), tmp_path / "teacher.safetensors")
    use(tiny("trs_deit", teacher=tmp_path / "teacher.safetensors").objective(), torch.float16)


@pytest.mark.parametrize(
    "stray",
    [lambda x: x * torch.ones(()), lambda x: x[torch.arange(len(x))], lambda x: x * x.sum().item(), torch.Tensor.cpu],
    ids=["scalar", "index", "item", "copy"],
)
def test_a_stray_host_tensor_is_caught(tiny, stray):
    model = tiny("plain")
    model.classifier.register_forward_hook(lambda _, __, logits: stray(logits))
    with pytest.raises(RuntimeError, match=r"on the host|_local_scalar_dense"):
        use(model.objective(), torch.bfloat16)


def test_the_kernels_to_compile_are_gathered_in_a_gpus_dtypes_and_layout():
    config = resolve({"model": "mc_loss", "backbone": "test_resnet", "image_size": 64}, "cub")
    calls = compile_kernels.gather([config], 5, torch.bfloat16).values()
    assert {name for name, _ in calls} >= {"crop_normalize", "fused_batch_norm", "mutual_channel_loss"}
    maps = [arguments[0] for name, (arguments, _) in calls if name != "crop_normalize"]
    assert {(x.dtype, x.requires_grad, x.strides[1]) for x in maps} == {
        (torch.bfloat16, True, 1),
        (torch.bfloat16, False, 1),
        (torch.float32, False, 1),
    }
