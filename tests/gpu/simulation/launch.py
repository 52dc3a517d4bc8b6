"""`python launch.py ARGUMENTS` is `python ARGUMENTS` on a GPU: a real one, or else the simulation.

The simulation goes into this Python's environment, where it acts only in processes that are started
from here. It needs gcc, torch's CUDA 13 build, and the headers of the package nvidia-cuda-crt.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

HERE = Path(__file__).parent
PACKAGES = Path(sysconfig.get_path("purelib"))


def has_a_gpu():
    asking = "import torch; exit(not torch.cuda.is_available())"
    return shutil.which("nvidia-smi") and subprocess.call([sys.executable, "-c", asking]) == 0


def install_the_simulation():
    """Returns the library to preload."""
    library, source = PACKAGES / "libcuda.so.1", HERE / "runtime.c"
    if not library.exists() or library.stat().st_mtime < source.stat().st_mtime:
        options = ["-shared", "-fPIC", f"-Wl,-soname,{library.name}"]
        headers = PACKAGES / "nvidia/cu13/include"
        subprocess.check_call(["gcc", *options, "-I", headers, source, "-o", library])
    for name in ("fakecuda.py", "fakecuda_kernels.py"):
        shutil.copy2(HERE / name, PACKAGES)
    (PACKAGES / "fakecuda.pth").write_text("import fakecuda\n")
    return library


if __name__ == "__main__":
    if not has_a_gpu():
        os.environ["LD_PRELOAD"] = str(install_the_simulation())
        print("There is no GPU, so this runs on the simulation.", file=sys.stderr)
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
