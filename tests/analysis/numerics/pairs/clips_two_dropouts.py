import torch
from torch import nn


class Clips(nn.Module):
    """Encode a video as four clips of ten frames, one call per clip or all in one batch."""

    def __init__(self, how):
        super().__init__()
        self.how = how
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.net = nn.Sequential(
                nn.Conv3d(2, 4, 3, bias=False),
                nn.Dropout(0.3),
                nn.Dropout(0.1),
                nn.Tanh(),
                nn.AdaptiveAvgPool3d(1),
                nn.Flatten(),
                nn.Linear(4, 5),
            )

    def forward(self, video):
        parts = video.split(10, dim=2)
        if self.how == "loop":
            return torch.stack([self.net(part) for part in parts], dim=1)
        rows = self.net(torch.cat(parts))
        if self.how == "sample_major":
            return rows.unflatten(0, (-1, len(parts)))
        return rows.unflatten(0, (len(parts), -1)).transpose(0, 1)


reference = Clips("loop")


candidate = Clips("clip_major")


def inputs():
    return (torch.randn(3, 2, 40, 5, 5),)
