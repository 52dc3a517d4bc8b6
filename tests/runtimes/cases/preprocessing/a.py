import numpy as np
import torch
from model import network, pictures
from PIL import Image


def prepare(images):
    x = np.stack([np.asarray(Image.fromarray(i).resize((16, 16), Image.BILINEAR)) for i in images])
    return (
        torch.from_numpy((x.astype(np.float32) / 255 - 0.5) / 0.1).permute(0, 3, 1, 2).contiguous()
    )


if __name__ == "__main__":
    net = network().eval()
    net.load_state_dict(torch.load("weights.pt"))
    images, y = pictures(400, 1)
    with torch.no_grad():
        guess = torch.cat([net(b).argmax(1) for b in prepare(images).split(100)])
    print(f"accuracy={(guess.numpy() == y).mean():.4f}")
