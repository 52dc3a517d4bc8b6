"""An ordinary training script, which knows nothing of seedtrial.

It teaches one transformer layer to tell whether a sequence's tokens rise more often than they fall.
"""

import argparse
import json

import torch
import torch.nn.functional as F
from torch import Tensor, nn

TOKENS, LENGTH, WIDTH = 12, 8, 32


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(TOKENS, WIDTH)
        self.position = nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.encoder = nn.TransformerEncoderLayer(WIDTH, 4, 64, activation="gelu", batch_first=True)
        self.head = nn.Linear(WIDTH, 2)

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.head(self.encoder(self.embed(tokens) + self.position).mean(1))
        return logits


def sequences(count: int, generator: torch.Generator | None = None) -> tuple[Tensor, Tensor]:
    tokens = torch.randint(TOKENS, (count, LENGTH), generator=generator)
    return tokens, (tokens.diff().sign().sum(1) > 0).long()


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    torch.manual_seed(options.seed)
    model = Classifier()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(options.steps):
        tokens, labels = sequences(64)
        optimizer.zero_grad()
        F.cross_entropy(model(tokens), labels).backward()
        optimizer.step()
    tokens, labels = sequences(4000, torch.Generator().manual_seed(1))
    with torch.no_grad():
        logits = model.eval()(tokens)
    accuracy = (logits.argmax(1) == labels).double().mean()
    print(json.dumps({"accuracy": float(accuracy), "loss": float(F.cross_entropy(logits, labels))}))


if __name__ == "__main__":
    main()
