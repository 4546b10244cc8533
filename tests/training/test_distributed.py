"""The parts of multi-GPU training that need no run: synchronised batch norm, and idle weights."""

import pytest
import torch
from helpers import small_pvp, small_rapid_seg
from ranks import as_srun_would, run_each, synchronised_norm_step
from torch import nn

from ringvox.models import RapidSeg
from ringvox.models.pvp.image_encoder import ImageEncoder
from ringvox.training.run.machine import PlainNormsOnly, suit_machine

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


@pytest.mark.parametrize("where", DEVICES)
def test_a_synchronised_norm_equals_one_norm_of_all_rows_even_with_an_empty_rank(where):
    sizes = [70, 0, 1]
    inputs = 2 * torch.randn(2, 71, 6) + 3
    upstream = torch.randn(71, 6)
    ranks = as_srun_would(3)
    exit_codes, outputs = run_each(synchronised_norm_step, ranks, inputs, upstream, sizes, where)
    assert exit_codes == [0, 0, 0], outputs
    results = [torch.load(f"{rank}.pt", "cpu") for rank in range(3)]

    def of_each_rank(name):
        return [result[name] for result in results]

    norm = nn.BatchNorm1d(6)
    features, residuals = inputs.requires_grad_()
    output = (norm(features) + residuals).relu()
    output.backward(upstream)
    pairs = [
        (torch.cat(of_each_rank("output")), output),
        (torch.cat(of_each_rank("input_gradient"), dim=1), inputs.grad),
        (sum(of_each_rank("weight_gradient")), norm.weight.grad),
        (sum(of_each_rank("bias_gradient")), norm.bias.grad),
    ]
    for actual, expected in pairs:
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(of_each_rank("running_mean"), [norm.running_mean] * 3)
    torch.testing.assert_close(of_each_rank("running_var"), [norm.running_var] * 3)


@pytest.mark.parametrize("build_network", [small_rapid_seg, small_pvp])
def test_on_several_gpus_every_norm_is_synchronised(build_network):
    options = {
        "accelerator": "cuda",
        "devices": 2,
        "num_nodes": 1,
        "strategy": "auto",
        "precision": 32,
        "max_steps": -1,
        "sync_batchnorm": True,
        "plugins": None,
    }
    (plugin,) = suit_machine(options)["plugins"]
    network = plugin.apply(build_network())
    norms = [name.rpartition(".")[0] for name in network.state_dict() if "running_mean" in name]
    assert len(norms) > 10
    assert all(isinstance(network.get_submodule(name), nn.SyncBatchNorm) for name in norms)


def test_synchronising_keeps_the_activations_inside_a_timm_backbone_s_norms():
    encoder = ImageEncoder("test_efficientnet", "random", 4, checkpointing=False).eval()
    images = torch.randint(256, (1, 3, 64, 64)).byte()
    before = encoder(images)
    assert torch.equal(PlainNormsOnly().apply(encoder)(images), before)


@pytest.mark.parametrize(
    "options", [{}, {"affine": False}, {"momentum": None}, {"track_running_stats": False}]
)
def test_synchronising_does_not_change_the_output_of_a_user_s_norm(options):
    network = nn.Sequential(nn.BatchNorm2d(3, **options))
    images = 5 * torch.randn(2, 3, 4, 4) + 2
    expected = network(images)
    torch.testing.assert_close(PlainNormsOnly().apply(network)(images), expected, check_stride=True)


def test_ddp_leaves_out_no_part_of_a_network_that_overrides_its_losses():
    class OwnLosses(RapidSeg):
        def losses(self, batch):
            return super().losses(batch)

    network = small_rapid_seg()
    assert network.idle_parts() == [network.autoencoder, network.ring_segmenter]
    network.__class__ = OwnLosses
    assert network.idle_parts() == []
