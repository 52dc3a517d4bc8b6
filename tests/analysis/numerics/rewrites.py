"""Rewrites whose class follows from their formulas: (class, reference, candidate, inputs)."""

import math

import torch
import torch.nn.functional as F
from torch import nn


def normal(*shapes, dtype=torch.float32):
    return lambda: tuple(torch.randn(shape).to(dtype) for shape in shapes)


ROWS, IMAGES = normal((8, 32)), normal((2, 4, 12, 12))
FIXED = torch.randn(16, 32, generator=torch.Generator().manual_seed(0))


def centred(x, axes):
    return x - x.mean(axes, keepdim=True)


def standardised(x, axes, eps=1e-5):
    d = centred(x, axes)
    return d / (d.square().mean(axes, keepdim=True) + eps).sqrt()


def conv_by_unfold(x, w):
    return (w.flatten(1) @ F.unfold(x, 3, padding=1)).view(len(x), len(w), *x.shape[2:])


def tanh_gelu(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def shifted_logsumexp(x):
    top = x.amax(-1, keepdim=True).detach()
    return (x - top).exp().sum(-1).log() + top.squeeze(-1)


def rms_norm_upcast(x):
    wide = x.float()
    return (wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


def as_convolution(linear):
    conv = nn.Conv1d(linear.in_features, linear.out_features, 1)
    conv.load_state_dict({"weight": linear.weight[..., None], "bias": linear.bias})
    return nn.Sequential(nn.Unflatten(1, (-1, 1)), conv, nn.Flatten())


def labelled():
    return torch.randn(8, 5), torch.randint(5, (8,))


LINEAR = nn.Linear(32, 6)

# fmt: off
REWRITES = {
    "nearest_by_repeat": ("identical rounding", lambda x: F.interpolate(x, scale_factor=2), lambda x: x.repeat_interleave(2, 2).repeat_interleave(2, 3), IMAGES),
    "stack_by_cat": ("identical", lambda a, b: torch.stack([a, b]), lambda a, b: torch.cat([a[None], b[None]]), normal((4, 5), (4, 5))),
    "roll_by_cat": ("identical", lambda x: x.roll(3, 1), lambda x: torch.cat([x[:, -3:], x[:, :-3]], 1), ROWS),
    "relu_by_mask": ("identical", F.relu, lambda x: x * (x > 0), ROWS),
    "conv_by_unfold": ("rounding", lambda x, w: F.conv2d(x, w, padding=1), conv_by_unfold, normal((2, 4, 8, 8), (6, 4, 3, 3))),
    "conv_relu_pool": ("rounding", lambda x, w: F.avg_pool2d(F.conv2d(x, w, padding=1).relu(), 2), lambda x, w: F.avg_pool2d(conv_by_unfold(x, w).relu(), 2), normal((2, 4, 8, 8), (6, 4, 3, 3))),
    "pool_by_mean": ("rounding", lambda x: F.avg_pool2d(x, 3), lambda x: x.unflatten(3, (-1, 3)).unflatten(2, (-1, 3)).mean((3, 5)), IMAGES),
    "layer_norm_two_pass": ("rounding", lambda x: F.layer_norm(x, x.shape[-1:]), lambda x: standardised(x, -1), ROWS),
    "batch_norm_by_hand": ("rounding", lambda x: F.batch_norm(x, None, None, training=True), lambda x: standardised(x, (0, 2, 3)), IMAGES),
    "instance_norm_by_hand": ("rounding", F.instance_norm, lambda x: standardised(x, (2, 3)), IMAGES),
    "norm_then_relu": ("rounding", lambda x: F.instance_norm(x).relu(), lambda x: standardised(x, (2, 3)).relu(), IMAGES),
    "gelu_by_erf": ("rounding", F.gelu, lambda x: 0.5 * x * (1 + torch.erf(x / math.sqrt(2))), ROWS),
    "tanh_gelu_by_hand": ("rounding", lambda x: F.gelu(x, approximate="tanh"), tanh_gelu, ROWS),
    "mish_by_softplus": ("rounding", F.mish, lambda x: x * F.softplus(x).tanh(), ROWS),
    "sigmoid_by_tanh": ("rounding", torch.sigmoid, lambda x: 0.5 + 0.5 * (x / 2).tanh(), ROWS),
    "logsumexp_shifted": ("rounding", lambda x: x.logsumexp(-1), shifted_logsumexp, ROWS),
    "log_softmax_by_logsumexp": ("rounding", lambda x: x.log_softmax(-1), lambda x: x - x.logsumexp(-1, keepdim=True), ROWS),
    "cross_entropy_by_gather": ("rounding identical", F.cross_entropy, lambda x, y: -x.log_softmax(1).gather(1, y[:, None]).mean(), labelled),
    "embedding_by_one_hot": ("rounding identical", lambda w, i: w[i], lambda w, i: F.one_hot(i, 8).to(w.dtype) @ w, labelled),
    "reassociated": ("rounding", lambda a, b, c: (a @ b) @ c, lambda a, b, c: a @ (b @ c), normal((6, 7), (7, 8), (8, 9))),
    "cumsum_by_matmul": ("rounding", lambda x: x.cumsum(-1), lambda x: x @ torch.ones(32, 32, dtype=x.dtype).triu(), ROWS),
    "divide_by_reciprocal": ("rounding", lambda a, b: a / b, lambda a, b: a * b.reciprocal(), lambda: (torch.randn(8, 8), torch.rand(8, 8) + 0.5)),
    "rsqrt": ("rounding", lambda x: 1 / (x + 1e-5).sqrt(), lambda x: (x + 1e-5).rsqrt(), lambda: (torch.rand(8, 8),)),
    "variance_two_pass": ("rounding", lambda x: x.var(-1, correction=0), lambda x: centred(x, -1).square().mean(-1), ROWS),
    "lerp": ("rounding", lambda a, b: a.lerp(b, 0.3), lambda a, b: 0.7 * a + 0.3 * b, normal((8, 8), (8, 8))),
    "float32_constant": ("rounding", lambda x: x / 3, lambda x: x * 0.3333333432674408, ROWS),
    "float32_weights": ("rounding", lambda x: F.linear(x, FIXED), lambda x: (x[:, None] * FIXED).sum(-1), ROWS),
    "upcast_in_half": ("rounding identical", lambda x: F.rms_norm(x, x.shape[-1:], eps=1e-6), rms_norm_upcast, normal((8, 32), dtype=torch.float16)),
    "silu_in_half": ("rounding", F.silu, lambda x: x * x.sigmoid(), normal((8, 32), dtype=torch.float16)),
    "softmax_in_bfloat16": ("rounding", lambda x: x.softmax(-1), lambda x: x.log_softmax(-1).exp(), normal((8, 32), dtype=torch.bfloat16)),
    "silu_in_double": ("rounding", F.silu, lambda x: x * x.sigmoid(), normal((8, 32), dtype=torch.float64)),
    "linear_as_convolution": ("rounding identical", LINEAR, as_convolution(LINEAR), ROWS),
    "mask_by_multiply": ("identical", lambda x, m: torch.where(m > 0, x, 0), lambda x, m: x * m, lambda: (torch.randn(6, 6), torch.ones(6, 6).tril())),
    "relu_by_clamp": ("edge", F.relu, lambda x: x.clamp(min=0), ROWS),
    "abs_by_sqrt": ("edge", torch.abs, lambda x: x.square().sqrt(), ROWS),
    "softplus_naive": ("edge", F.softplus, lambda x: (1 + x.exp()).log(), ROWS),
    "log_of_softmax": ("edge", lambda x: x.log_softmax(-1), lambda x: x.softmax(-1).log(), ROWS),
    "sigmoid_by_exp": ("edge", torch.sigmoid, lambda x: 1 / (1 + (-x).exp()), ROWS),
    "expm1_naive": ("edge", torch.expm1, lambda x: x.exp() - 1, ROWS),
    "hardswish_kink": ("edge", F.hardswish, lambda x: x * (x + 3).clamp(0, 6) / 6, ROWS),
    "round_half_up": ("edge", torch.round, lambda x: (x + 0.5).floor(), ROWS),
    "max_pool_by_amax": ("edge", lambda x: F.max_pool2d(x, 2), lambda x: x.unflatten(3, (-1, 2)).unflatten(2, (-1, 2)).amax((3, 5)), IMAGES),
    "clamp_dropped": ("edge", lambda x: x.clamp(-50, 50), lambda x: x + 0, ROWS),
    "hypot_naive": ("edge", lambda a, b: torch.hypot(a, b + 0).detach(), lambda a, b: (a * a + b * b).sqrt().detach(), normal((8, 8), (8, 8))),
    "distance_expanded": ("edge", lambda a, b: (a[:, None] - b).square().sum(-1), lambda a, b: a.square().sum(1)[:, None] - 2 * a @ b.T + b.square().sum(1), normal((6, 8), (7, 8))),
    "mean_by_sum_in_half": ("edge", lambda x: x.mean(-1), lambda x: x.sum(-1) / x.shape[-1], normal((2, 2048), dtype=torch.float16)),
    "large_for_infinite_mask": ("edge", lambda x, m: x.masked_fill(~m, -math.inf).softmax(-1), lambda x, m: x.masked_fill(~m, -1e9).softmax(-1), lambda: (torch.randn(6, 6), torch.ones(6, 6, dtype=torch.bool).tril())),
    "abs_dropped_on_positive_input": ("edge", torch.abs, lambda x: x + 0, lambda: (torch.rand(8, 8) + 0.1,)),
    "zeros_in_the_given_input": ("edge", F.relu, lambda x: x.clamp(min=0), lambda: (torch.randn(8, 8).relu(),)),
    "truncating_division": ("edge", lambda i: i // 3, lambda i: torch.div(i, 3, rounding_mode="trunc"), lambda: (torch.arange(20),)),
    "average_of_bytes": ("edge", lambda a, b: ((a.int() + b) // 2).byte(), lambda a, b: (a + b) // 2, lambda: torch.randint(100, (2, 9), dtype=torch.uint8).unbind()),
    "epsilon_changed": ("different", lambda x: standardised(x, -1), lambda x: standardised(x, -1, 1e-6), ROWS),
    "sigmoid_gelu": ("different", F.gelu, lambda x: x * (1.702 * x).sigmoid(), ROWS),
    "tanh_gelu_without_float64": ("different", lambda x: F.gelu(x @ FIXED.T), lambda x: tanh_gelu(x @ FIXED.T), ROWS),
    "through_half": ("different", lambda x: x * 2, lambda x: (x.half() * 2).to(x.dtype), ROWS),
    "padding_mode": ("different", lambda x: F.avg_pool2d(x, 3, 1, 1), lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False), IMAGES),
    "in_place": ("different", F.relu, lambda x: x.relu_(), ROWS),
    "hidden_by_ones": ("different", lambda x: x * x, lambda x: 2 * x - 1, lambda: (torch.ones(4, 4),)),
    "one_value_in_thousands": ("different", lambda x: x + 0, lambda x: x.flatten().index_fill(0, torch.tensor(5), 0).view(x.shape), normal((64, 256))),
    "straight_through_lost": ("different", lambda x: x + (x.round() - x).detach(), torch.round, ROWS),
}
# fmt: on
