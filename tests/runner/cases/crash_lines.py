import json
import os
import subprocess
import sys
import threading
import time

import torch
from common import net, score, step

mode, seed = sys.argv[1], int(sys.argv[2])
m = net()
o = torch.optim.Adam(m.parameters(), 0.02)
for _ in range(10):
    step(m, o)
if mode == "mixed":
    if seed == 2:
        time.sleep(1000)
    if seed == 3:
        sys.exit(0)
    if seed == 4 and os.fork() == 0:
        time.sleep(777)
        os._exit(0)
    if seed == 5:
        subprocess.Popen(["sleep", "778"], start_new_session=True)
    if seed == 6:
        threading.Thread(target=time.sleep, args=(779,)).start()
    if seed == 7:
        input("continue? ")
    if seed == 8:
        os.chdir("/")
print(json.dumps({"accuracy": score(m)[0]}))
