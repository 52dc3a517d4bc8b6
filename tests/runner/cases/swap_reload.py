# trains, saves, and tests a new instance
import json
import sys

import torch
from common import net, score, step

m = net()
o = torch.optim.Adam(m.parameters(), 0.02)
for _ in range(30):
    step(m, o)
torch.save(m.state_dict(), sys.argv[1] + "/last.pt")
t = net()
t.load_state_dict(torch.load(sys.argv[1] + "/last.pt"), strict=sys.argv[2] == "strict")
print(json.dumps({"accuracy": score(t.eval())[0]}))
