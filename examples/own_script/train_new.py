"""train.py, rewritten to report its accuracy as it goes. The rewrite has a bug."""

import argparse

import torch
import torch.nn.functional as F
from train import Classifier, sequences


def accuracy(model: Classifier) -> float:
    tokens, labels = sequences(4000, torch.Generator().manual_seed(1))
    with torch.no_grad():
        return float((model.eval()(tokens).argmax(1) == labels).double().mean())


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--seed", type=int, default=0)
    torch.manual_seed(parser.parse_args().seed)
    model = Classifier()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for step in range(1, 201):
        tokens, labels = sequences(64)
        optimizer.zero_grad()
        F.cross_entropy(model(tokens), labels).backward()
        optimizer.step()
        if step % 50 == 0:
            print(f"step {step}, accuracy: {accuracy(model):.5f}")


if __name__ == "__main__":
    main()
