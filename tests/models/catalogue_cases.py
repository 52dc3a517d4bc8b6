"""For each replacement of the catalogue, calls that it must take, with their inputs' shapes."""

import torch
import torch.nn.functional as F
from torch import nn

ROWS, IMAGES, HEADS = [(6, 10)], [(2, 4, 7, 9)], [(2, 4, 5, 8)] * 3
SEEN = torch.tensor([[1, 1, 0, 1, 0], [0] * 5, [1] * 5, [1, 0, 0, 0, 0], [0, 1, 1, 1, 1]]).bool()


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def trained(module):
    generator = torch.Generator().manual_seed(0)
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.is_floating_point():
            tensor.data = 0.5 + torch.rand(tensor.shape, generator=generator)
    return module


def written_by(activation):
    return lambda x: activation(kept := x * 1, inplace=True) + kept


def conv_norm(*between, **options):
    return trained(nn.Sequential(nn.Conv2d(4, 6, 3, **options), *between, nn.BatchNorm2d(6)))


LAYER = [(trained(nn.LayerNorm(10)), ROWS), (nn.LayerNorm((7, 9), 1e-12, False), IMAGES)]
GROUP = [(trained(nn.GroupNorm(2, 4)), IMAGES)]
INSTANCE = [(trained(nn.InstanceNorm2d(4, affine=True)), IMAGES)]
RMS = [(trained(nn.RMSNorm(10, 1e-6)), ROWS), (nn.RMSNorm(10), ROWS)]
MAX = [
    (nn.MaxPool2d(3, 2, 1), IMAGES),
    (nn.MaxPool2d((2, 3), padding=1, ceil_mode=True), IMAGES),
    (nn.MaxPool2d(2, 2, dilation=2, ceil_mode=True), IMAGES),
]
GRID = [(2, 4, 7, 9), (2, 5, 6, 2)]
CASES = {
    "adaptive_avg_pool_matmul": [
        (nn.AdaptiveAvgPool2d(size), IMAGES) for size in ((3, 4), 1, (None, 11))
    ],
    "adaptive_max_pool_slices": [(nn.AdaptiveMaxPool2d(size), IMAGES) for size in ((3, 4), 1)],
    "attention_matmul": [
        (lambda q, k, v: F.scaled_dot_product_attention(q, k, v, SEEN), HEADS),
        (
            lambda q, k, v: F.scaled_dot_product_attention(q, k, v, SEEN.float().log(), scale=0.2),
            HEADS,
        ),
        (
            lambda q, k, v: F.scaled_dot_product_attention(
                q, k, v, is_causal=True, enable_gqa=True
            ),
            [(2, 4, 3, 8), (2, 2, 5, 8), (2, 2, 5, 6)],
        ),
    ],
    "avg_pool_conv": [
        (nn.AvgPool2d(3, 2, 1), IMAGES),
        (nn.AvgPool2d(3, 2, 1, count_include_pad=False), IMAGES),
        (nn.AvgPool2d(4, 3, 1, ceil_mode=True), IMAGES),
        (nn.AvgPool2d(2, ceil_mode=True, divisor_override=3), IMAGES),
    ],
    "batchnorm_affine": [(trained(nn.BatchNorm2d(4)), IMAGES), (trained(nn.BatchNorm1d(10)), ROWS)],
    "batchnorm_fold": [
        (conv_norm(), IMAGES),
        (conv_norm(stride=2, padding=1, groups=2, bias=False), IMAGES),
        (conv_norm(nn.Hardtanh(inplace=True)), IMAGES),
    ],
    "conv1d_conv2d": [
        (nn.Conv1d(4, 6, 3, 2, 1), [(2, 4, 9)]),
        (nn.Conv1d(4, 6, 3, padding="same", dilation=2, groups=2), [(4, 9)]),
    ],
    "conv3d_conv2d": [
        (nn.Conv3d(2, 4, 3, (2, 1, 2), 1), [(2, 2, 5, 6, 7)]),
        (nn.Conv3d(2, 4, (2, 3, 3), padding="same", dilation=(3, 1, 1)), [(2, 2, 5, 6, 7)]),
    ],
    "cumsum_matmul": [
        (lambda x: x.cumsum(1), IMAGES),
        (lambda x: x * torch.cumsum(x > 0, -1), ROWS),
    ],
    "einsum_matmul": [
        (lambda q, k: torch.einsum("bhqd,bhkd->bhqk", q, k), HEADS[:2]),
        (lambda a, b, c: torch.einsum("...ij, jk, kl", a, b, c), [(2, 3, 4), (4, 5), (5, 6)]),
        (lambda a, b: torch.einsum("ij,k->kj", [a, b]), [(3, 4), (5,)]),
    ],
    "erf_polynomial": [(torch.erf, ROWS)],
    "erf_tanh": [(torch.erf, ROWS)],
    "gelu_erf": [(nn.GELU(), ROWS)],
    "gelu_sigmoid": [(nn.GELU(), ROWS)],
    "gelu_tanh": [(nn.GELU(), ROWS), (nn.GELU("tanh"), ROWS)],
    "grid_sample_index": [
        (lambda x, at: F.grid_sample(x, at, align_corners=False), GRID),
        (lambda x, at: F.grid_sample(x, at, "nearest", "border", True), GRID),
    ],
    "groupnorm_float32": GROUP,
    "groupnorm_rescaled": GROUP,
    "hardsigmoid_clamp": [(nn.Hardsigmoid(), ROWS), (written_by(F.hardsigmoid), ROWS)],
    "hardswish_clamp": [(nn.Hardswish(), ROWS), (written_by(F.hardswish), ROWS)],
    "instancenorm_float32": INSTANCE,
    "instancenorm_rescaled": INSTANCE,
    "layernorm_float32": LAYER,
    "layernorm_rescaled": LAYER,
    "linear_conv2d": [(nn.Linear(9, 5), IMAGES), (nn.Linear(10, 3, bias=False), ROWS)],
    "log_softmax_exp": [(nn.LogSoftmax(1), IMAGES)],
    "max_pool_slices": [*MAX, (nn.MaxPool2d(2), IMAGES)],
    "max_pool_unpadded": MAX,
    "mish_tanh": [(nn.Mish(), ROWS), (written_by(F.mish), ROWS)],
    "norm_sqrt": [(lambda x: x.norm(dim=1, keepdim=True), ROWS), (F.normalize, ROWS)],
    "pixel_shuffle_reshape": [(nn.PixelShuffle(2), IMAGES)],
    "pixel_unshuffle_reshape": [(nn.PixelUnshuffle(2), [(2, 3, 4, 6)])],
    "resize_doublings": [(nn.Upsample(scale_factor=4, mode="bilinear"), IMAGES)],
    "resize_index": [
        (nn.Upsample((10, 5), mode="bilinear"), IMAGES),
        (nn.Upsample(scale_factor=1.5), IMAGES),
        (nn.Upsample(scale_factor=2, mode="bicubic", align_corners=True), IMAGES),
    ],
    "resize_matmul": [
        (nn.Upsample(scale_factor=8, mode="bilinear"), IMAGES),
        (nn.Upsample((10, 5), mode="bilinear", align_corners=True), IMAGES),
    ],
    "resize_repeat": [(nn.Upsample(scale_factor=(2, 3)), IMAGES)],
    "rmsnorm_float32": RMS,
    "rmsnorm_rescaled": RMS,
    "rsqrt_divide": [(lambda x: torch.rsqrt(x * x + 1), ROWS)],
    "silu_sigmoid": [(nn.SiLU(), ROWS), (written_by(F.silu), ROWS)],
    "softmax_exp": [(nn.Softmax(1), IMAGES), (lambda x: x.softmax(-1), ROWS)],
    "softplus_log": [(nn.Softplus(), ROWS), (nn.Softplus(2, 5), ROWS)],
    "vector_norm_sqrt": [(lambda x: torch.linalg.vector_norm(x, dim=-1), ROWS)],
}


def cases_of(name):
    generator = torch.Generator().manual_seed(0)
    for call, shapes in CASES[name]:
        module = nn.Sequential(call) if isinstance(call, nn.Module) else Calls(call)
        yield module.eval(), tuple(torch.randn(shape, generator=generator) for shape in shapes)
