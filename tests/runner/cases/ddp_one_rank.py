import argparse
import json
import os
import socket

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn


def run(rank, a):
    dist.init_process_group("gloo", init_method=a.init, rank=rank, world_size=2)
    g = torch.Generator().manual_seed(0)
    x = torch.randn(2000, 16, generator=g)
    y = (x[:, 0] * x[:, 1] > 0).long()
    torch.manual_seed(a.seed)
    net = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 2))
    model = nn.parallel.DistributedDataParallel(net)
    opt = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(60):
        opt.zero_grad()
        nn.functional.cross_entropy(model(x[rank:1000:2]), y[rank:1000:2]).backward()
        opt.step()
    if rank == 0:
        print(json.dumps({"acc": (net(x[1000:]).argmax(1) == y[1000:]).float().mean().item()}))
    dist.destroy_process_group()


if __name__ == "__main__":
    p = argparse.ArgumentParser()
    p.add_argument("--seed", type=int, default=0)
    p.add_argument("--self-is-rank0", action="store_true")
    a = p.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    if "RANK" in os.environ:
        a.init = "env://"
        run(int(os.environ["RANK"]), a)
    else:
        with socket.socket() as s:
            s.bind(("127.0.0.1", 0))
            a.init = f"tcp://127.0.0.1:{s.getsockname()[1]}"
        if a.self_is_rank0:  # as Lightning's "ddp" strategy does
            c = mp.get_context("spawn").Process(target=run, args=(1, a))
            c.start()
            run(0, a)
            c.join()
        else:
            mp.spawn(run, (a,), nprocs=2)
