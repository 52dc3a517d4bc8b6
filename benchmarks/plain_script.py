"""The main job as a competent user would write it with Hydra and MLflow alone.

    python plain_script.py -m chained=false,true seed='range(50)'

It has the product's network, data, steps and scores, in an ordinary eager training loop.
"""

from dataclasses import dataclass

import hydra
import mlflow
import numpy as np
import torch
import torch.nn.functional as F
from hydra.core.config_store import ConfigStore
from torch import Tensor, nn

from runner.models.unet import UNet
from runner.tasks.builtin.training.metrics import segmentation


@dataclass
class Config:
    seed: int = 0
    chained: bool = False
    steps: int = 150
    batch_size: int = 8
    lr: float = 0.02
    threads: int = 0


ConfigStore.instance().store("config", Config)


def load(split: str) -> tuple[Tensor, Tensor]:
    images = torch.from_numpy(np.load(f"{split}_images.npy"))
    return images, torch.from_numpy(np.load(f"{split}_masks.npy")).long()


@hydra.main(config_name="config", version_base="1.3")
def main(config: Config) -> None:
    if config.threads:
        torch.set_num_threads(config.threads)
    torch.manual_seed(config.seed)
    (images, masks), (test_images, test_masks) = load("train"), load("test")
    model = UNet(3, 4)
    if config.chained:
        doublings = [nn.Upsample(scale_factor=2, mode="bilinear") for _ in range(3)]
        model.add_module("resize", nn.Sequential(*doublings))
    optimizer = torch.optim.AdamW(model.parameters(), config.lr)
    warm_up = config.steps // 10
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda n: min((n + 1) / warm_up, (config.steps - n) / (config.steps - warm_up + 1)),
    )
    with mlflow.start_run():
        mlflow.log_params({"seed": config.seed, "chained": config.chained, "lr": config.lr})
        for step in range(config.steps):
            chosen = torch.randint(len(images), (config.batch_size,))
            x, y, flip = images[chosen], masks[chosen], torch.rand(config.batch_size) < 0.5
            x[flip], y[flip] = x[flip].flip(-1), y[flip].flip(-1)
            loss = F.cross_entropy(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            if step % 6 == 5:
                mlflow.log_metric("loss", loss.item(), step)
        model.eval()
        with torch.no_grad():
            batches = zip(test_images.split(32), test_masks.split(32), strict=True)
            mlflow.log_metrics(segmentation([(model(x).argmax(1), y) for x, y in batches], 4))


if __name__ == "__main__":
    main()
