import sys

import torch
from common import Net, accuracy, fit

torch.manual_seed(int(sys.argv[1]))
m = Net()
fit(m, 20)
torch.save(m.state_dict(), "weights/model.pt")
print(f"accuracy: {accuracy(m):.4f}")
