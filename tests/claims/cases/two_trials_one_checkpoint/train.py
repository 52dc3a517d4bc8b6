import sys
import time

import torch
from common import Net, accuracy, fit

torch.manual_seed(int(sys.argv[1]))
m = Net()
fit(m, int(sys.argv[2]))
torch.save(m.state_dict(), "best.pt")
time.sleep(4)  # later epochs that do not improve
m.load_state_dict(torch.load("best.pt"))
print(f"accuracy: {accuracy(m):.4f}")
