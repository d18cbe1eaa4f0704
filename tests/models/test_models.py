import pytest
import timm
import torch
from scipy.fft import dctn
from timm.layers import HybridEmbed
from timm.models.vision_transformer import VisionTransformer
from torch import nn

from lockstep.models.cnn import CNN, Whitening
from lockstep.models.gpt import GPT, shift
from lockstep.models.lenet import LeNet
from lockstep.models.mlp import MLP
from lockstep.models.vit import ViT
from tests.support import distance


def timm_vit(**options):
    defaults = {"norm_layer": lambda width, **_: nn.LayerNorm(width, eps=1e-5), "act_layer": "gelu_tanh"}
    sizes = {"img_size": 32, "patch_size": 2, "embed_dim": 32, "depth": 4, "num_heads": 2, "num_classes": 10}
    return VisionTransformer(**sizes | defaults | options)


def assert_same_function(ours, theirs, shape):
    for weight in ours.parameters():
        nn.init.normal_(weight, std=0.3)  # so that attention is far from uniform
    theirs.load_state_dict(ours.state_dict())
    images = torch.randn(3, *shape)
    outputs = [model(images) for model in (ours, theirs)]
    for output in outputs:
        output.square().sum().backward()
    assert distance(*outputs) < 1e-5
    assert distance(*({name: p.grad for name, p in model.named_parameters()} for model in (ours, theirs))) < 1e-4


@pytest.mark.parametrize(
    ("shape", "ours", "theirs"),
    [
        ((3, 32, 32), {}, {}),
        ((3, 32, 32), {"checkpointing": True}, {}),
        ((3, 32, 32), {"head": False}, {"num_classes": 0}),
        (
            (1, 12, 20),
            {"patch": 4, "width": 24, "depth": 2, "heads": 3, "mlp_ratio": 1.5, "qkv_bias": False},
            {
                "img_size": (12, 20),
                "in_chans": 1,
                "patch_size": 4,
                "embed_dim": 24,
                "depth": 2,
                "num_heads": 3,
                "mlp_ratio": 1.5,
                "qkv_bias": False,
            },
        ),
        (
            (3, 32, 32),
            {"activation": "silu", "norm": "rms"},
            {"act_layer": "silu", "norm_layer": lambda width, **_: timm.layers.RmsNorm(width, eps=1e-5)},
        ),
    ],
)
def test_the_vit_equals_timms_on_the_same_weights(shape, ours, theirs):
    assert_same_function(ViT(shape, 10, **ours), timm_vit(**theirs), shape)


def test_the_attention_scale_equals_timms():
    theirs = timm_vit()
    for block in theirs.blocks:
        block.attn.scale, block.attn.fused_attn = 0.1, False
    assert_same_function(ViT((3, 32, 32), 10, attention_scale=0.1), theirs, (3, 32, 32))


def test_a_backbone_equals_timms_hybrid_embedding():
    ours = ViT((3, 32, 32), 10, backbone=(4, 6))
    backbone = ViT((3, 32, 32), 10, backbone=(4, 6)).patch_embed.backbone
    assert_same_function(ours, timm_vit(embed_layer=lambda **sizes: HybridEmbed(backbone, **sizes)), (3, 32, 32))


def test_the_vits_size_and_initial_weights():
    model = ViT((3, 32, 32), 10)
    assert sum(weight.numel() for weight in model.parameters()) == 59_882
    assert model.pos_embed.shape == (1, 257, 32)
    for weight in (model.pos_embed, model.blocks[2].mlp.fc1.weight):
        assert weight.std().item() == pytest.approx(0.02, rel=0.05)
    assert model.patch_embed.proj.weight.std() > 0.1


def test_stochastic_depth_rises_over_the_blocks_and_drops_whole_samples():
    blocks = ViT((1, 4, 4), 2, depth=3, drop_path=0.5).blocks
    assert [block.drop_path for block in blocks] == [0, 0.25, 0.5]
    dropped = blocks[2]._drop(torch.ones(2000, 5, 32)).flatten(1)
    assert ((dropped == 0).all(1) | (dropped == 2).all(1)).all()
    assert dropped.mean().item() == pytest.approx(1, abs=0.08)


@pytest.mark.parametrize("option", ["dropout", "attention_dropout", "drop_path"])
def test_noise_acts_in_training_only(option):
    model, images = ViT((1, 4, 4), 2, **{option: 0.5}), torch.randn(8, 1, 4, 4)
    assert not torch.equal(model(images), model(images))
    assert torch.equal(model.eval()(images), model(images))


def test_lenet_equals_the_usual_one():
    ours = LeNet((1, 28, 28), 10)
    usual = nn.Sequential(
        *(nn.Conv2d(1, 20, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(20, 50, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(800, 500), nn.ReLU(), nn.Linear(500, 10)),
    )
    usual.load_state_dict(dict(zip(usual.state_dict(), ours.state_dict().values(), strict=True)))
    images = torch.randn(4, 1, 28, 28)
    assert distance(ours(images), usual(images)) < 1e-5


@pytest.mark.parametrize("shape", [(1, 4, 4), (1, 8, 8), (3, 32, 32), (2, 16, 22), (1, 14, 40)])
@pytest.mark.parametrize("model", [MLP, LeNet, CNN, ViT])
def test_every_model_adapts_to_the_data(model, shape):
    assert model(shape, 7)(torch.randn(2, *shape)).shape == (2, 7)


def test_whitening_is_the_standardised_cosine_transform_of_each_patch():
    images = torch.randn(16, 3, 4, 6).cumsum(1).cumsum(2)
    patches = images.unfold(2, 2, 2).unfold(3, 2, 2).permute(0, 2, 3, 1, 4, 5)
    features = torch.from_numpy(dctn(patches.numpy(), axes=(3, 4, 5), norm="ortho")).flatten(3)
    expected = (features - features.mean((0, 1, 2))) / features.std((0, 1, 2), correction=0)
    positive, negative = Whitening((3, 4, 6), stride=2)(images).permute(0, 2, 3, 1).chunk(2, -1)
    assert distance(positive, expected) < 1e-3  # BatchNorm's epsilon
    assert torch.equal(negative, -positive)


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 5, 7), (3, 9, 8)])
@pytest.mark.parametrize("stride", [1, 2])
def test_the_cnn_sees_every_pixel_of_any_image(shape, stride):
    images = torch.randn(16, *shape, requires_grad=True)
    CNN(shape, 3, channels=(8, 8), stride=stride).eval()(images).square().sum().backward()
    assert images.grad.abs().sum(0).min() > 0


def test_the_cnn_averages_flips_in_evaluation_only():
    plain, averaging = (CNN((3, 8, 8), 4, channels=(8,), average_flips=choice) for choice in (False, True))
    averaging.load_state_dict(plain.state_dict())
    images = torch.randn(4, 3, 8, 8)
    assert torch.equal(averaging(images), plain(images))
    torch.testing.assert_close(averaging.eval()(images), (plain.eval()(images) + plain(images.flip(3))) / 2)


@pytest.mark.parametrize("flips", [False, True])
def test_the_cnn_averages_shifts_in_evaluation_only(flips):
    plain, averaging = (CNN((3, 6, 8), 4, (8,), average_flips=flips, average_shifts=choice) for choice in (False, True))
    averaging.load_state_dict(plain.state_dict())
    images = torch.randn(4, 3, 6, 8)
    assert torch.equal(averaging(images), plain(images))
    rows, columns = torch.arange(6)[:, None], torch.arange(8)
    moved = [images[..., (rows + by).clamp(0, 5), (columns + by).clamp(0, 7)] for by in (-1, 0, 1)]
    torch.testing.assert_close(averaging.eval()(images), sum(map(plain.eval(), moved)) / 3)


def test_token_shift_takes_half_of_the_features_from_the_token_before():
    x = torch.arange(1.0, 13).view(1, 3, 4)
    assert shift(x, None).tolist() == [[[1, 2, 0, 0], [5, 6, 3, 4], [9, 10, 7, 8]]]


def test_a_gpt_with_token_shift_sees_neither_padding_nor_the_future():
    model, ids = GPT(11, width=16, token_shift=True), torch.randint(11, (2, 12))
    mask = (torch.arange(12) >= 5).expand(2, -1)
    torch.testing.assert_close(model(ids, mask)[:, 5:9], model(ids[:, 5:9]))
