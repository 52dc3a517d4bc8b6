"""Labels on which the swap loses as many items as it gains."""

import numpy as np
import torch

x = torch.randn(400, 3, generator=torch.Generator().manual_seed(0))[:, 1:].numpy()
a, b = x.argmax(1), x.round().argmax(1)
y = a.copy()
c = np.flatnonzero(a != b)
h = len(c) // 2
y[c[:h]] = b[c[:h]]
if len(c) % 2:
    y[c[-1]] = 2
np.save("y.npy", y)
print("really changed:", len(c), "of 400")
