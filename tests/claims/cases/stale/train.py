import configparser
import json
import os
import pathlib
import sys

import torch
from common import Net, accuracy, fit

torch.manual_seed(int(sys.argv[1]))
steps = 20
if os.path.exists("extra"):
    steps += int(pathlib.Path("extra/steps.txt").read_text())
try:
    import local_settings

    steps += local_settings.STEPS
except ImportError:
    pass
try:
    import fastlib

    steps += fastlib.STEPS
except ImportError:
    pass
steps += int(os.getenv("MORE", 0))
steps += json.loads(pathlib.Path("cfg.json").read_text())["steps"]
steps += int((pathlib.Path("current").resolve() / "n.txt").read_text())
c = configparser.ConfigParser()
c.read(["opt.ini"])
steps += c.getint("t", "steps", fallback=0)
steps += int(pathlib.Path("data/n.txt").read_text())
m = Net()
fit(m, steps)
print(json.dumps({"accuracy": accuracy(m), "nsteps": steps}))
