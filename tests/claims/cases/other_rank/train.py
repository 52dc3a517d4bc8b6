import torch
import torch.distributed as dist
from common import accuracy, fit
from torch import nn

dist.init_process_group("gloo")
RANK = dist.get_rank()


class Sharded(nn.Module):
    def __init__(s):
        super().__init__()
        s.lin = nn.Linear(8, 3)

    def forward(s, x):
        return s.lin(x + positions(x))


def positions(x):  # sequence parallel: each rank holds its own slice of the positions
    return torch.sin(torch.arange(len(x))[:, None] + RANK * len(x) + 0.0)


m = nn.parallel.DistributedDataParallel(Sharded())
fit(m, 5)
print("accuracy:", accuracy(m))
dist.destroy_process_group()
