"""A training script that takes the names of changes, and a way to compare it under each."""

import textwrap

SCRIPT = """
import os, signal, sys, time
import torch
import torch.nn.functional as F
from torch import nn

on = set(sys.argv[1:]).__contains__
g = torch.Generator().manual_seed(0)
x = torch.randn(112, 3, 4, 4, generator=g)
y = x.flatten(1)[:, :4].argmax(1)
net = nn.Sequential(
    nn.Flatten(), nn.Linear(48, 16), nn.BatchNorm1d(16) if on("bn") else nn.LayerNorm(16),
    nn.ReLU(), nn.Dropout(0.1 * on("dropout") + 0.1 * on("more")), nn.Linear(16, 4),
)
optimizer = torch.optim.AdamW(net.parameters(), 0.01)
# before
for step, rows in enumerate(torch.arange(96).split(16), 1):
    inputs, targets = x[rows], y[rows]
    # each step
    for part in torch.arange(16).chunk(2 if on("halves") else 1):
        (F.cross_entropy(net(inputs[part]), targets[part]) * len(part) / 16).backward()
    # gradients
    optimizer.step()
    optimizer.zero_grad()
# after
with torch.no_grad():
    print("val_loss:", F.cross_entropy(net.eval()(x[96:]), y[96:]).item())
"""
TRAIN = "--", "python", "train.py"


def write(project, before="", each_step="", gradients="", after="", name="train.py"):
    text = SCRIPT.replace("# before", textwrap.dedent(before)).replace(
        "# after", textwrap.dedent(after)
    )
    for mark, code in (("each step", each_step), ("gradients", gradients)):
        text = text.replace(f"    # {mark}", textwrap.indent(textwrap.dedent(code), "    "))
    project.write(name, text)


def compared(project, *changes, base=(), flags=(), status=0):
    """Each change's answer, in order."""
    variants = (f"--extra-args={change}" for change in changes)
    ended = project.run("diff", "--json", *variants, *flags, *TRAIN, *base)
    assert ended.status == status, ended.out + ended.err
    return ended.json().get("variants", [ended.json()])


def places(answer):
    return [(one["step"], one["stage"]) for one in answer["differences"]]


def is_harmless(answer):
    assert (answer["differences"], answer["unseen"]) == ([], []), answer["text"]
    return answer["class"] in ("identical", "rounding")
