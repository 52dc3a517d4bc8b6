import json
import sys
import time
from pathlib import Path

import torch
from common import net, score, step

items = [Path(f"data/{i}").read_text() for i in range(2100)]  # 2,100 data files
scale = json.loads(Path("eval.json").read_text())["scale"]  # a config file opened after them
m = net()
o = torch.optim.Adam(m.parameters(), 0.02)
for _ in range(10):
    step(m, o)
if sys.argv[1] == "2":
    time.sleep(7)  # one slow seed, so that the first command ends partial
print(json.dumps({"accuracy": score(m)[0] * scale}))
