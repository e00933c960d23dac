"""`initialize()` draws with the true fans and the gain of what follows."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from nets import Apply, bits
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import initwatch


class Bare(nn.Module):
    def __init__(self, shape, use):
        super().__init__()
        self.weight, self.use = nn.Parameter(torch.randn(shape)), use

    def forward(self, x):
        return self.use(x, self.weight)


def applied_and_from_code(model, x, *args, **options):
    """The model as `initialize` leaves it, and a copy that its code was run on."""
    twin = copy.deepcopy(model)
    exec(initwatch.initialize(model, x, *args, **options).code, {"model": twin})
    return model, twin


LAYERS = {
    "linear": (lambda: nn.Linear(200, 100), (4, 200), 200, 100),
    "convolution": (lambda: nn.Conv2d(32, 64, 3), (2, 32, 5, 5), 288, 576),
    "depthwise": (lambda: nn.Conv2d(900, 900, 3, groups=900), (2, 900, 4, 4), 9, 9),
    "transposed": (lambda: nn.ConvTranspose2d(64, 16, 3), (2, 64, 4, 4), 576, 144),
    "transposed, stride 2": (lambda: nn.ConvTranspose2d(64, 16, 4, 2), (2, 64, 4, 4), 256, 256),
    "in, out": (lambda: Bare((300, 50), torch.matmul), (4, 300), 300, 50),
    "transposed by hand": (lambda: Bare((300, 50), lambda x, w: x @ w.T), (4, 50), 50, 300),
    "addmm": (lambda: Bare((300, 50), lambda x, w: torch.addmm(torch.zeros(50), x, w)), (4, 300), 300, 50),
    "einsum": (lambda: Bare((4, 80, 30), lambda x, w: torch.einsum("bhi,hio->bho", x, w)), (4, 4, 80), 80, 30),
    "weight norm": (lambda: weight_norm(nn.Linear(200, 100)), (4, 200), 200, 100),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(("scheme", "mode"), [("he", "fan_in"), ("he", "fan_out"), ("xavier", "fan_in")])
@pytest.mark.parametrize("distribution", ["normal", "uniform"])
def test_true_fans(name, scheme, mode, distribution):
    build, shape, fan_in, fan_out = LAYERS[name]
    fan = (fan_in + fan_out) / 2 if scheme == "xavier" else fan_in if mode == "fan_in" else fan_out
    options = {"mode": mode, "distribution": distribution}
    for model in applied_and_from_code(nn.Sequential(build(), nn.ReLU()), torch.randn(shape), scheme, **options):
        weight = model[0].weight.detach()
        assert weight.std().item() == pytest.approx(math.sqrt(2 / fan), rel=0.04)
        assert (weight.abs().max() < 2.2 * weight.std()) == (distribution == "uniform")


@pytest.mark.parametrize(
    ("activation", "variance"),
    [
        (F.relu, 2),
        (lambda x: F.leaky_relu(x, 0.5), 1.6),
        (F.gelu, 2),
        (torch.tanh, 25 / 9),
        (torch.sigmoid, 1),
        (lambda x: x, 1),
        (lambda x: F.relu(F.layer_norm(x, (128,))), 2),
        (lambda x: torch.sin(30 * x), 2 / 900),
    ],
)
def test_auto_takes_the_gain_of_what_follows_and_makes_the_head_small(activation, variance):
    model = nn.Sequential(nn.Linear(128, 128), Apply(activation), nn.Linear(128, 100))
    for drawn in applied_and_from_code(model, torch.randn(8, 128)):
        assert drawn[0].weight.std().item() == pytest.approx(math.sqrt(variance / 128), rel=0.03)
        assert drawn[2].weight.std().item() == pytest.approx(0.01, rel=0.03)
        assert not drawn[0].bias.any()


def assert_orthogonal(matrix, gain=1.0):
    torch.testing.assert_close(matrix.float() @ matrix.float().T, gain**2 * torch.eye(len(matrix)), atol=0.03, rtol=0)


@pytest.mark.parametrize(("kind", "gates"), [(nn.LSTM, 4), (nn.GRU, 3), (nn.RNN, 1)])
def test_recurrent_matrices_are_orthogonal_gate_by_gate(kind, gates):
    for model in applied_and_from_code(kind(6, 16, 2, bidirectional=True), torch.randn(5, 3, 6)):
        for name in ["weight_hh_l0", "weight_hh_l1_reverse"]:
            for gate in model.get_parameter(name).chunk(gates):
                assert_orthogonal(gate)


def test_a_forget_gate_set_on_purpose_is_kept():
    model = nn.LSTM(6, 16)
    nn.init.ones_(model.bias_hh_l0[16:32])
    initwatch.initialize(model, torch.randn(5, 3, 6))
    assert model.bias_hh_l0[16:32].eq(1).all() and not model.bias_ih_l0.any()


def test_fused_queries_keys_and_values_are_three_matrices():
    attend = Apply(lambda x: F.scaled_dot_product_attention(*x.chunk(3, -1)))
    by_hand = nn.Sequential(nn.Linear(16, 48), attend, nn.Linear(16, 16))
    built_in = nn.TransformerEncoderLayer(16, 2, 32)
    for model, name in [(by_hand, "0.weight"), (built_in, "self_attn.in_proj_weight")]:
        for drawn in applied_and_from_code(model, torch.randn(6, 6, 16)):
            for block in drawn.get_parameter(name).chunk(3):
                assert_orthogonal(block)


def test_orthogonal_in_16_bits_and_channels_last():
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.ReLU()).to(torch.bfloat16, memory_format=torch.channels_last)
    for drawn in applied_and_from_code(model, torch.randn(2, 8, 5, 5).bfloat16(), "orthogonal"):
        assert_orthogonal(drawn[0].weight.flatten(1), math.sqrt(2))


def test_a_tied_embedding_stays_tied_and_small_with_its_padding_row_zero():
    model = nn.Sequential(nn.Embedding(200, 256, padding_idx=1), nn.LayerNorm(256), nn.Linear(256, 200, bias=False))
    model[2].weight = model[0].weight
    for drawn in applied_and_from_code(model, torch.randint(200, (4, 9))):
        assert drawn[2].weight is drawn[0].weight and not drawn[0].weight[1].any()
        assert drawn[0].weight.std().item() == pytest.approx(0.02, rel=0.03)


def test_experts_that_got_no_token_are_drawn_too():
    class Routed(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = nn.ModuleList(nn.Linear(128, 128) for _ in range(3))

        def forward(self, x):
            return self.experts[1](x).relu()

    model = Routed()
    initwatch.initialize(model, torch.randn(4, 128), "he")
    assert [expert.weight.std().item() for expert in model.experts] == pytest.approx([0.125] * 3, rel=0.03)


def test_undo_and_bad_arguments():
    model, x = nn.Linear(4, 4), torch.randn(3, 4)
    before = bits(model)[:-1]
    initwatch.initialize(model, x).undo()
    assert bits(model)[:-1] == before
    for argument in ["scheme", "distribution", "mode"]:
        with pytest.raises(ValueError, match=f"{argument} must be one of"):
            initwatch.initialize(model, x, **{argument: "lecun"})


@pytest.mark.parametrize(("after", "std"), [(lambda x: x / 16, 0.32), (lambda x: 30 * torch.tanh(x / 30), 0.02)])
def test_a_tied_embedding_allows_for_scaled_logits_but_not_for_a_soft_cap(after, std):
    model = nn.Sequential(nn.Embedding(200, 256), nn.LayerNorm(256), nn.Linear(256, 200, bias=False), Apply(after))
    model[2].weight = model[0].weight
    initwatch.initialize(model, torch.randint(200, (4, 9)))
    assert model[0].weight.std().item() == pytest.approx(std, rel=0.03)


def test_the_first_post_norm_block_is_drawn_like_the_others_after_a_sum_with_positions():
    positions = torch.randn(8, 32)
    blocks = [nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, batch_first=True) for _ in range(3)]
    model = nn.Sequential(nn.Linear(8, 32), Apply(lambda x: x + positions), *blocks, nn.Linear(32, 5))
    for parameter in model.parameters():
        if parameter.dim() > 1:
            nn.init.normal_(parameter)
    assert initwatch.fix(model, torch.randn(16, 8, 8)).after.ok
    first, *others = (block.self_attn.out_proj.weight.std().item() for block in blocks)
    assert others == pytest.approx([first, first], rel=0.1)
