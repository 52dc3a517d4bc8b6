"""The suite of script forms on a GPU, with the forms that only a GPU has."""

import pytest
import torch

from tests.instrument.forms import FORMS, Form
from tests.instrument.test_forms import check, rows

pytestmark = pytest.mark.gpu
_CPU_ONLY = (
    "quantized",
    "rebuilt and quantized",
    "tensor subclass",
    "default devices",
    "data parallel",
)
_CPU_ONLY += ("fused transformer",)  # the simulation has no nested tensors
_AMP = """
optimizer, scaler = torch.optim.SGD(model.parameters(), 0.3), torch.amp.GradScaler(init_scale=2**18)
for _ in range(8):
    optimizer.zero_grad()
    with torch.autocast("cuda"):
        loss = F.cross_entropy(model(x), y)
    scaler.scale(loss).backward(), scaler.step(optimizer), scaler.update()"""
_STREAM = """
side = torch.cuda.Stream()
side.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(side):
    fit(model)
torch.cuda.current_stream().wait_stream(side)"""
_CAPTURE = """
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    fit(model, steps=1)
graph.replay()"""
_SPLIT_INSIDE = """
Net.forward = lambda self, x: self.head(nn.parallel.data_parallel(self.encoder, x))"""
_BY_HAND = """
def split(x, parallel=nn.parallel):
    replicas = parallel.replicate(model, [0, 1])
    return parallel.gather(parallel.parallel_apply(replicas, parallel.scatter((x,), [0, 1])), 0)"""

GPU_FORMS = {name: form for name, form in FORMS.items() if name not in _CPU_ONLY} | {
    "moved after a call": Form(before="model.cpu()(x.cpu()); model.cuda()"),
    "scored on the CPU": Form("output = model.cpu()(test.cpu()).cuda()"),
    "on the second GPU": Form(
        before="model.cuda(1); x, y, test = x.cuda(1), y.cuda(1), test.cuda(1)", gpus=2
    ),
    "mixed precision with a scaler": Form(training=_AMP),
    "pinned memory": Form(
        before="loader = torch.utils.data.DataLoader(x.cpu(), 32, num_workers=1, pin_memory=True)",
        training="fit(model, lambda _: model(next(iter(loader)).cuda(non_blocking=True)), steps=2)",
    ),
    "a side stream": Form(training=_STREAM),
    "captured": Form(training=_STREAM + _CAPTURE),
    "split": Form(
        "output = nn.DataParallel(model)(test)", training="fit(nn.DataParallel(model))", gpus=2
    ),
    "split in training, with dropout": Form(
        before="model.head.append(nn.Dropout(0.1))", training="fit(nn.DataParallel(model))", gpus=2
    ),
    "split by the function": Form(
        training="fit(model, lambda x: nn.parallel.data_parallel(model, x))", gpus=2
    ),
    "split inside the model": Form(before=_SPLIT_INSIDE, gpus=2),
    "split by hand": Form(before=_BY_HAND, training="fit(model, split)", gpus=2),
    "split with one item": Form(
        "output = torch.cat([nn.DataParallel(rebuilt())(one) for one in test.split(31)])", gpus=2
    ),
}


@pytest.mark.parametrize("form", rows(GPU_FORMS))
def test_form(project, form, monkeypatch):
    if torch.cuda.device_count() < form.gpus:
        pytest.skip(f"needs {form.gpus} GPUs")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(form.gpus))))
    check(project, form, "cuda")
