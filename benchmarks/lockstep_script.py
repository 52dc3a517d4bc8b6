"""A training script with faults and harmless rewrites to choose from. `lockstep.py` runs it."""

import argparse
import math
import os
import socket

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

BATCH, STEPS_AN_EPOCH, EPOCHS, CLASSES = 16, 12, 2, 10
LATER = STEPS_AN_EPOCH + 1
FAULTS = {
    "scaled_init": (0, "weights"),
    "other_init": (0, "weights"),
    "other_shuffle": (1, "batch"),
    "other_preparation": (1, "batch"),
    "shifted_labels": (1, "batch"),
    "smaller_batch": (1, "batch"),
    "no_reshuffle": (LATER, "batch"),
    "late_augmentation": (LATER, "batch"),
    "stays_in_eval": (LATER, "mode"),
    "frozen_layer": (1, "mode"),
    "dropout_in_eval": (1, "mode"),
    "norm_eps": (1, "forward"),
    "other_activation": (1, "forward"),
    "more_dropout": (1, "forward"),
    "shifted_stream": (1, "forward"),
    "scaled_residual": (1, "forward"),
    "late_dropout": (LATER, "forward"),
    "label_smoothing": (1, "loss"),
    "summed_loss": (1, "loss"),
    "class_weights": (1, "loss"),
    "undivided_accumulation": (1, "loss"),
    "ranks_not_averaged": (1, "ranks"),
    "no_zero_grad": (2, "gradient"),
    "tight_clipping": (1, "gradient"),
    "detached_branch": (1, "gradient"),
    "wrong_backward": (1, "gradient"),
    "higher_rate": (1, "update"),
    "no_weight_decay": (1, "update"),
    "late_schedule": (2, "update"),
    "other_beta2": (2, "update"),
    "forgotten_weight": (1, "update"),
    "optimizer_reset": (LATER, "update"),
    "evaluates_in_train_mode": (STEPS_AN_EPOCH, "evaluation"),
    "evaluation_prepared_otherwise": (STEPS_AN_EPOCH, "evaluation"),
    "evaluation_drops_items": (STEPS_AN_EPOCH, "evaluation"),
}
"""The step and the stage at which each begins."""
HARMLESS = (
    "renamed", "fused_optimizer", "adam_by_hand", "norm_by_hand", "activation_by_hand",
    "linear_by_hand", "loss_by_hand", "softmax_in_the_model", "accumulation", "ddp", "reordered",
    "checkpointing", "other_kernels", "sanity_check", "gradient_scaler", "evaluation_in_one_batch",
)  # fmt: skip
WITHOUT_BATCHNORM = ("undivided_accumulation", "ranks_not_averaged", "accumulation", "ddp")
change = ""


class WrongBackward(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(_, gradient):
        return gradient * 0.9


class Activation(nn.Module):
    def __init__(self, is_smooth):
        super().__init__()
        self.is_smooth = is_smooth

    def forward(self, x):
        x = WrongBackward.apply(x) if change == "wrong_backward" else x
        if change == "other_activation":
            return F.gelu(x, approximate="tanh") if self.is_smooth else F.leaky_relu(x, 0.01)
        if change == "activation_by_hand":
            return x * 0.5 * (1 + torch.erf(x / math.sqrt(2))) if self.is_smooth else x * (x > 0)
        return F.gelu(x) if self.is_smooth else F.relu(x)


class LinearByHand(nn.Linear):
    def forward(self, x):
        return torch.einsum("...i,oi->...o", x, self.weight) + self.bias


class LayerNormByHand(nn.LayerNorm):
    def forward(self, x):
        x = x - x.mean(-1, keepdim=True)
        return x / (x.square().mean(-1, keepdim=True) + self.eps).sqrt() * self.weight + self.bias


class BatchNormByHand(nn.BatchNorm2d):
    def forward(self, given):
        x, mean, var = given.float(), self.running_mean, self.running_var
        if self.training:
            var, mean = torch.var_mean(x, (0, 2, 3), correction=0)
            with torch.no_grad():
                count = x.numel() / len(mean)
                self.running_mean.lerp_(mean, self.momentum)
                self.running_var.lerp_(var * count / (count - 1), self.momentum)
        scale = self.weight / (var + self.eps).sqrt()
        x = (x - mean[:, None, None]) * scale[:, None, None] + self.bias[:, None, None]
        return x.to(given.dtype)


def linear(*sizes):
    return (LinearByHand if change == "linear_by_hand" else nn.Linear)(*sizes)


def residual(x, branch):
    branch = branch.detach() + 0 * branch if change == "detached_branch" else branch
    return x + (0.98 * branch if change == "scaled_residual" else branch)


class ConvBlock(nn.Module):
    def __init__(self, channels, width, groups):
        super().__init__()
        eps = 1e-4 if change == "norm_eps" else 1e-5
        batch_norm = BatchNormByHand if change == "norm_by_hand" else nn.BatchNorm2d
        self.conv = nn.Conv2d(channels, width, 3, padding=1)
        self.norm = nn.GroupNorm(4, width, eps) if groups else batch_norm(width, eps)
        self.act, self.adds = Activation(is_smooth=False), channels == width

    def forward(self, x):
        x = x.contiguous(memory_format=torch.channels_last) if change == "other_kernels" else x
        if change == "checkpointing":  # not the BatchNorm, which would count each batch twice
            y = self.act(self.norm(checkpoint(self.conv, x, use_reentrant=False)))
        else:
            y = self.act(self.norm(self.conv(x)))
        return residual(x, y) if self.adds else y


class TransformerBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        norm = LayerNormByHand if change == "norm_by_hand" else nn.LayerNorm
        eps = 1e-6 if change == "norm_eps" else 1e-5
        self.norm, self.qkv, self.out = (
            norm(width, eps),
            linear(width, 3 * width),
            linear(width, width),
        )
        self.mlp = nn.Sequential(
            norm(width, eps), linear(width, 4 * width), Activation(True), linear(4 * width, width)
        )

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        if change == "other_kernels":
            mixed = (q @ k.mT / math.sqrt(q.shape[-1])).softmax(-1) @ v
        else:
            mixed = F.scaled_dot_product_attention(q, k, v)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        if change == "checkpointing":
            return x + checkpoint(self.mlp, x, use_reentrant=False)
        return residual(x, self.mlp(x))


class Net(nn.Module):
    def __init__(self, kind, groups):
        super().__init__()
        self.is_conv = kind == "conv"
        self.stem = ConvBlock(3, 32, groups) if self.is_conv else nn.Embedding(50, 32)
        blocks = (
            ConvBlock(32, 32, groups) if self.is_conv else TransformerBlock(32) for _ in range(3)
        )
        self.blocks = nn.Sequential(*blocks)
        self.drop = nn.Dropout(0.2 if change == "more_dropout" else 0.1)
        self.head = linear(32, CLASSES)

    def forward(self, x):
        x = self.blocks(self.stem(x))
        logits = self.head(self.drop(x.mean((2, 3)) if self.is_conv else x.mean(1)))
        return logits.log_softmax(-1) if change == "softmax_in_the_model" else logits


def data(kind, count, seed):
    generator = torch.Generator().manual_seed(seed)
    y = torch.randint(CLASSES, (count,), generator=generator)
    if kind == "conv":
        return torch.randn(count, 3, 12, 12, generator=generator) + 0.2 * y[:, None, None, None], y
    return torch.randint(20, (count, 16), generator=generator) + 3 * y[:, None], y


def prepared_otherwise(x):
    return x * 1.05 + 0.1 if x.is_floating_point() else x.index_fill(1, torch.tensor([0]), 49)


def loss_of(logits, y):
    if change == "loss_by_hand":
        return (logits.float().logsumexp(-1) - logits.gather(1, y[:, None])[:, 0]).mean()
    if change == "softmax_in_the_model":
        return F.nll_loss(logits, y)
    return F.cross_entropy(
        logits,
        (y + 1) % CLASSES if change == "shifted_labels" else y,
        weight=torch.linspace(0.8, 1.2, CLASSES) if change == "class_weights" else None,
        reduction="sum" if change == "summed_loss" else "mean",
        label_smoothing=0.01 if change == "label_smoothing" else 0.0,
    )


def optimizer_for(net):
    weights = list(net.parameters())[: -1 if change == "forgotten_weight" else None]
    return torch.optim.AdamW(
        weights,
        betas=(0.9, 0.99 if change == "other_beta2" else 0.999),
        weight_decay=0.0 if change == "no_weight_decay" else 0.01,
        fused=change == "fused_optimizer",
    )


@torch.no_grad()
def adam_by_hand(net, moments, step, rate):
    for weight in net.parameters():
        mean, square = moments.setdefault(
            weight, (torch.zeros_like(weight), torch.zeros_like(weight))
        )
        mean.copy_(0.9 * mean + 0.1 * weight.grad)
        square.copy_(0.999 * square + 0.001 * weight.grad**2)
        direction = mean / (1 - 0.9**step) / ((square / (1 - 0.999**step)).sqrt() + 1e-8)
        weight -= rate * (direction + 0.01 * weight)


@torch.no_grad()
def evaluate(net, x, y, amp):
    net.train(change == "evaluates_in_train_mode")
    x = prepared_otherwise(x) if change == "evaluation_prepared_otherwise" else x
    batches = x.split(len(x) if change == "evaluation_in_one_batch" else 16)
    with torch.autocast("cpu", torch.bfloat16, enabled=amp):
        logits = torch.cat(
            [net(b) for b in batches[: -1 if change == "evaluation_drops_items" else None]]
        )
    net.train(change != "stays_in_eval")
    return F.cross_entropy(logits.float(), y[: len(logits)]).item()


def join_two_ranks():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    child = os.fork()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=int(not child), world_size=2)
    return child


def build(kind, groups):
    torch.manual_seed(1 if change == "other_init" else 0)
    net = core = Net(kind, groups)
    torch.manual_seed(2)
    if change == "scaled_init":
        core.head.weight.data *= 0.5
    core.stem.requires_grad_(change != "frozen_layer")
    core.drop.train(change != "dropout_in_eval")
    return core, nn.Sequential(net) if change == "renamed" else net


def train(kind, amp, groups, chosen):
    """Gives each step's loss, and then each validation's."""
    global change
    change, has_ranks = chosen, chosen in ("ddp", "ranks_not_averaged")
    child = join_two_ranks() if has_ranks else None
    core, net = build(kind, groups)
    net = nn.parallel.DistributedDataParallel(net) if change == "ddp" else net
    (x, y), held_out = data(kind, BATCH * STEPS_AN_EPOCH, 0), data(kind, 40, 1)
    optimizer = None if change == "adam_by_hand" else optimizer_for(core)
    scaler = torch.amp.GradScaler("cpu", enabled=change == "gradient_scaler")
    losses, scores, moments = [], [], {}
    if change == "sanity_check":
        evaluate(core, held_out[0][:16], held_out[1], amp)
    torch.rand(int(change == "shifted_stream"))
    for epoch in range(EPOCHS):
        seed = 0 if change == "no_reshuffle" else epoch + 7 * (change == "other_shuffle")
        order = torch.randperm(len(x), generator=torch.Generator().manual_seed(seed))
        core.drop.p += 0.1 * (epoch and change == "late_dropout")
        optimizer = optimizer_for(core) if epoch and change == "optimizer_reset" else optimizer
        for rows in order.split(12 if change == "smaller_batch" else BATCH):
            step = len(losses) + 1
            rows = rows.flip(0) if change == "reordered" else rows
            rows = rows[dist.get_rank() :: 2] if has_ranks else rows
            parts = rows.chunk(4 if "accumulation" in change else 1)
            losses.append(0.0)
            for part in parts:
                is_odd = change == "other_preparation" or (epoch and change == "late_augmentation")
                with torch.autocast("cpu", torch.bfloat16, enabled=amp):
                    loss = loss_of(net(prepared_otherwise(x[part]) if is_odd else x[part]), y[part])
                scaler.scale(loss / (len(parts) if change == "accumulation" else 1)).backward()
                losses[-1] += loss.item() / len(parts)
            rate = 3e-3 * (1.1 if change == "higher_rate" else 1)
            rate *= 0.97 ** max(step - 1 - (change == "late_schedule"), 0)
            if optimizer:
                scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(core.parameters(), 0.5 if change == "tight_clipping" else 100)
            if optimizer:
                optimizer.param_groups[0]["lr"] = rate
                scaler.step(optimizer)
                scaler.update()
            else:
                adam_by_hand(core, moments, step, rate)
            if change != "no_zero_grad":
                core.zero_grad()
        scores.append(evaluate(core, *held_out, amp))
    if has_ranks:
        dist.destroy_process_group()
        os.waitpid(child, 0) if child else os._exit(0)
    return losses + scores


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("kind", choices=("conv", "transformer"))
    parser.add_argument("--amp", action="store_true")
    parser.add_argument("--groups", action="store_true", help="GroupNorm in place of BatchNorm")
    parser.add_argument("--change", choices=(*FAULTS, *HARMLESS), default="")
    options = parser.parse_args()
    print(f"val_loss: {train(options.kind, options.amp, options.groups, options.change)[-1]}")
