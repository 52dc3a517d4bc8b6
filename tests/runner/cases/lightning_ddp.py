import json
import os
import sys

import lightning as L
import torch

os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1")
L.seed_everything(int(sys.argv[1]))


class M(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(
            torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1)
        )

    def training_step(self, x, i):
        return (self.net(x) - x[:, :1].abs()).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


x = torch.randn(128, 4)
m = M()
t = L.Trainer(
    accelerator="cpu",
    devices=2,
    strategy="ddp",
    max_epochs=1,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
t.fit(m, torch.utils.data.DataLoader(x, 16))
with open("ranks.txt", "a") as file:
    file.write(f"rank {t.global_rank}: {type(m.net[1]).__name__}\n")
if t.is_global_zero:
    print(json.dumps({"loss": m.training_step(x, 0).item()}))
