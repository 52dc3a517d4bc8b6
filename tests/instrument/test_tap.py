"""The tap and its observers."""

import json
import sys

import pytest
import torch
from torch import nn

from runner.analysis.tensors.torch_internals import mode_stack
from runner.instrument.fused_layers import FusedLayers
from runner.instrument.op_watcher import OpWatcher
from runner.rewriting.swaps import Swaps
from tests.instrument.forms import Form
from tests.instrument.test_forms import printed, trial, write

COUNTING = """
from runner.instrument.events import Observer

class CallCounter(Observer):
    def start(self):
        self.counts = {}

    def before_call(self, call):
        self.counts[call.name] = self.counts.get(call.name, 0) + 1

    def report(self, *, ended):
        return {"calls_by_model": self.counts}
"""


@pytest.mark.slow
def test_a_new_observer_is_one_file_and_one_line(project):
    project.write("../site-packages/counting.py", COUNTING)
    project.before_runs(
        "import counting, runner.instrument.install as install\n"
        "install.OBSERVERS.append(counting.CallCounter)"
    )
    write(project, Form("output = model.head(model.encoder(test))"))
    trial(project, "module")
    stored = [path.read_text() for path in project.result_files()]
    counts = json.dumps({"0 Net": 4, "0 Net.encoder": 1, "0 Net.head": 1})
    assert len(stored) == 2 and all(counts in json.dumps(json.loads(text)) for text in stored)


ONLY_TORCH = """
import sys
before = set(sys.modules)
import torch, torch._dynamo
with_torch = set(sys.modules)
"""
LOADED = """
def packages(names):
    return {name.partition(".")[0] for name in names} - sys.stdlib_module_names
print("before torch:", sorted(packages(before) & {"torch", "numpy", "pydantic", "yaml"}))
print("loaded:", sorted(packages(sys.modules) & OURS))
"""


@pytest.mark.slow
@pytest.mark.parametrize("command", [(), ("evaluate",)])
def test_the_users_process_loads_only_numpy_and_torch_and_torch_only_with_the_script(
    project, command
):
    write(project, Form(training="" if command else "fit(model)"))
    ours = {"pydantic", "yaml", "omegaconf", "hydra", "psutil", "pandas", "scipy", "safetensors"}
    ours |= {"ml_dtypes", "PIL", "matplotlib", "mlflow", "joblib", "jinja2", "onnx"}
    script = (project.folder / "train.py").read_text()
    project.write("train.py", ONLY_TORCH + script + LOADED.replace("OURS", repr(ours)))
    settings = ("--config-dir", "conf", "variant=scoped_function", "task.metric=val_loss", "seed=0")
    # With a flag, the command gets a Python of its own.
    ended = project.run(*command, *settings, "--", sys.executable, "-W", "ignore", "train.py")
    assert ended.status == 0, ended.err
    outputs = [path.read_text() for path in project.folder.glob(".seedtrial/**/output.txt")]
    assert len(outputs) >= 2
    for text in outputs:
        assert printed(text, "before torch:") == printed(text, "loaded:") == " []"


def test_the_watcher_stays_under_the_scripts_modes_and_leaves_with_its_last_listener():
    watcher, heard = OpWatcher(), []

    def listener(function, args, kwargs, result):
        heard.append(function.__name__)

    with torch.device("cpu"), Swaps(()):
        watcher.listen(listener)
    torch.neg(torch.ones(1))
    watcher.stop()
    torch.ones(1)
    assert heard == ["ones", "neg"] and mode_stack() == []


def test_watching_leaves_a_transformer_its_fused_kernels():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    encoder, x = nn.TransformerEncoder(layer, 1).eval(), torch.randn(2, 3, 4)
    padding, watcher = torch.tensor([[False] * 3, [False, True, True]]), OpWatcher()

    def padded(*_):
        return encoder(x, src_key_padding_mask=padding)[1, 1:]

    watcher.listen(lambda *_: None)
    try:
        with torch.no_grad():
            assert padded().any() and not FusedLayers(Swaps(())).call(padded, encoder).any()
    finally:
        watcher.stop()
