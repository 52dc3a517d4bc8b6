"""Forms that a training script may take. Adding one is a row of `FORMS`.

A row has lines to run before the training, the training itself, and the lines that compute
`output`, which is scored. They see the names of `SCRIPT`.
"""

from dataclasses import dataclass

NET = """
import sys
import torch
import torch.nn.functional as F
from torch import nn

CHANGE = sys.argv[1] if sys.argv[1:] else None  # the change, made in the source
DEVICE = "cpu"

def doubled_gelu(x, approximate="none"):
    return 2 * F.gelu(x)

class Norm(nn.Module):
    def __init__(self, old):
        super().__init__()
        self.weight, self.bias = old.weight, old.bias
    def forward(self, x):
        return x * (x.square().mean(-1, keepdim=True) + 0.1).rsqrt() * self.weight + self.bias

def activation(in_encoder):
    if CHANGE == "module" or (CHANGE == "scoped_module" and in_encoder):
        return nn.SiLU()
    return nn.PReLU() if CHANGE == "new_weights" and in_encoder else nn.ReLU()

class Block(nn.Module):
    def __init__(self, in_encoder):
        super().__init__()
        self.linear = nn.Linear(8, 8)
        self.changed = CHANGE == "function" or (CHANGE == "scoped_function" and in_encoder)
    def forward(self, x):
        return 2 * F.gelu(self.linear(x)) if self.changed else F.gelu(self.linear(x))

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        norm = Norm(nn.LayerNorm(8)) if CHANGE == "module" else nn.LayerNorm(8)
        self.encoder = nn.Sequential(nn.Linear(4, 8), norm, activation(True), Block(True))
        self.head = nn.Sequential(Block(False), activation(False), nn.Linear(8, 3))
        self.to("meta" if self.head[2].weight.is_meta else DEVICE)
    def forward(self, x):
        return self.head(self.encoder(x))
    def stream(self, x):
        for half in x.split(16):
            h = self.head(self.encoder(half))
            yield 2 * F.gelu(h) if CHANGE == "function" else F.gelu(h)
"""

SCRIPT = """
import copy, io, os, sys, warnings
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.utils.checkpoint import checkpoint
from net import DEVICE, Net
warnings.simplefilter("ignore")
torch.set_num_threads(1)
torch.manual_seed(0)
x, test = torch.randn(2, 32, 4).to(DEVICE)
y = x[:, :3].argmax(1)

def fit(model, call=None, after=lambda: None, steps=4):
    optimizer = torch.optim.SGD(model.parameters(), 0.3)
    for _ in range(steps):
        optimizer.zero_grad()
        F.cross_entropy((call or model)(x), y).backward()
        optimizer.step()
        after()

def rebuilt():
    new = Net()
    new.load_state_dict(model.state_dict())
    return new.eval()

def reloaded(value):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)

def in_turn(layers, h):
    for layer in layers:
        h = layer(h)
    return h

def averaged(average, model):
    for old, new in zip(average.parameters(), model.parameters()):
        old.data.lerp_(new.data, 0.5)

def quantized(model):
    return torch.ao.quantization.quantize_dynamic(model, {nn.Linear})

class Holder(nn.Module):
    def __init__(self, **parts):
        super().__init__()
        for name, part in parts.items():
            self.add_module(name, part)
    def forward(self, x):
        return self.inner(x)

model = Net()
# before
# training
with torch.no_grad():
    # score
# The objects' types, attributes and keys are part of what the baseline must keep.
# FSDP's attributes end in a random id, and the compiler, which is turned off, adds its own.
names = lambda module: sorted(name[:24] for name in vars(module) if "compile" not in name)
looks = [(type(module).__name__, names(module)) for module in model.modules()]
looks += model.state_dict()
if not dist.is_initialized() or dist.get_rank() == 0:
    print("looks", *str(looks).split(), sep="|")
    print("val_loss:", F.cross_entropy(output.float(), y).item())
if dist.is_initialized():
    dist.destroy_process_group()
"""

SWAPS = {
    "module": [
        {"module": "torch.nn.ReLU", "with": "torch.nn.SiLU"},
        {"module": "torch.nn.LayerNorm", "with": "net.Norm"},
    ],
    "scoped_module": [{"module": "torch.nn.ReLU", "with": "torch.nn.SiLU", "where": "encoder.*"}],
    "function": [{"function": "torch.nn.functional.gelu", "with": "net.doubled_gelu"}],
    "scoped_function": [
        {"function": "torch.nn.functional.gelu", "with": "net.doubled_gelu", "where": "encoder.*"}
    ],
    "new_weights": [{"module": "torch.nn.ReLU", "with": "torch.nn.PReLU", "where": "encoder.*"}],
}


@dataclass(frozen=True)
class Form:
    score: str = "output = model.eval()(test)"
    before: str = ""
    training: str = "fit(model)"
    ranks: int = 1
    gpus: int = 1
    """How many it sees, where it runs on any."""
    preload: tuple[str, ...] = ()
    """Slow imports, to be made once for all its runs."""
    where: str = "encoder.*"
    """The scoped swaps' pattern, by the names in the model that is trained."""


_LIGHTNING = """
import lightning
class Task(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model, self.average = model, copy.deepcopy(model).requires_grad_(False)
    def training_step(self, batch):
        return F.cross_entropy(self.model(batch[0]), batch[1])
    def on_train_batch_end(self, *_):
        averaged(self.average, self.model)
    def validation_step(self, batch):
        self.output = self.average(test)
    def configure_optimizers(self):
        return torch.optim.SGD(self.model.parameters(), 0.3)
task, loader = Task(model), torch.utils.data.DataLoader(list(zip(x, y)), 16)
trainer = lightning.Trainer(
    accelerator=DEVICE, devices=1, max_epochs=2, logger=False, enable_checkpointing=False,
    enable_progress_bar=False, enable_model_summary=False,
)"""
_FSDP = """
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
mesh = init_device_mesh(DEVICE, (dist.get_world_size(),))
fully_shard(model.encoder, mesh=mesh), fully_shard(model, mesh=mesh)"""
_ALONE = "dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)"
_RANKS = "dist.init_process_group('gloo'); x = x + dist.get_rank()"
_SUBCLASS = """
from torch.utils._pytree import tree_map_only
class Boxed(torch.Tensor):
    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
    def __init__(self, inner):
        self.inner = inner
    __torch_function__ = torch._C._disabled_torch_function_impl
    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        result = op(*tree_map_only(cls, lambda t: t.inner, args), **kwargs or {})
        return cls(result) if op.__name__.startswith(("detach", "clone")) else result
model.head[2].weight = nn.Parameter(Boxed(model.head[2].weight.data), requires_grad=False)"""
_TRANSFORMER = """
layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)
mixer = nn.TransformerEncoder(layer, 2).eval().to(DEVICE)
padding = (torch.arange(8) >= torch.tensor([[8], [5], [3], [6]])).to(DEVICE)
model_learns = lambda: torch.tensor(torch.is_grad_enabled())
class Mixed(Net):
    def forward(self, x):
        mixed = self.mixer(x.view(4, 8, 4), src_key_padding_mask=padding)
        return super().forward(mixed.view(32, 4))
model = Mixed()
model.mixer = mixer
if sys.argv[1:] == ["module"]:
    from net import Norm
    for layer in mixer.layers:
        layer.norm1, layer.norm2 = Norm(layer.norm1), Norm(layer.norm2)
        zeros = lambda *call: call[2].masked_fill(padding[..., None] & ~model_learns(), 0)
        layer.register_forward_hook(zeros)  # as the fused kernel gives, which would not call Norm
    mixer.use_nested_tensor = False
    torch.backends.mha.set_fastpath_enabled(False)"""
_COMPILE = "torch.compile({}, backend='eager')".format
_CHECKPOINT = "fit(model, lambda x: model.head(checkpoint(model.encoder, x, use_reentrant={})))"

FORMS = {
    "plain": Form(),
    "environment copied": Form(before="variables = os.environ.copy()"),
    "averaged": Form(
        "output = average.eval()(test)",
        "average = AveragedModel(model)",
        "fit(model, after=lambda: average.update_parameters(model))",
    ),
    "teacher called first": Form(
        "output = teacher.eval()(test)",
        "teacher = Holder(inner=copy.deepcopy(model)).requires_grad_(False)",
        "fit(model, lambda x: teacher(x) + model(x), lambda: averaged(teacher, model))",
    ),
    "average held by the model": Form(
        "new = Pair(); new.load_state_dict(model.state_dict()); output = new.average(test)",
        "Pair = lambda: Holder(inner=(inner := Net()), average=copy.deepcopy(inner))\n"
        "model = Pair()",
        "fit(model.inner, model, lambda: averaged(model.average, model.inner))",
        where="inner.encoder.*",
    ),
    "deep copy": Form("output = copy.deepcopy(model).eval()(test)"),
    "early copy": Form(
        "early.load_state_dict(model.state_dict()); output = early(test)",
        "early = copy.deepcopy(model)",
    ),
    "rebuilt and reloaded": Form("output = rebuilt()(test)"),
    "wrapped": Form("output = nn.Sequential(model, nn.Softmax(1))(test)"),
    "rebuilt and wrapped": Form("output = Holder(inner=rebuilt())(test)"),
    "wrapped and then loaded": Form(
        "new = Holder(inner=Net()); new.load_state_dict(Holder(inner=model).state_dict())\n"
        "output = new(test)"
    ),
    "data parallel": Form("output = nn.DataParallel(rebuilt(), [])(test)"),
    "forward called": Form("output = rebuilt().forward(test)"),
    "a method that yields": Form("output = torch.cat([F.gelu(h) for h in model.stream(test)])"),
    "called in parts": Form("new = rebuilt(); output = new.head(new.encoder(test))"),
    "trained in parts": Form(
        "output = model.head(model.encoder(test))",
        training="fit(model, lambda x: model.head(model.encoder(x)))",
    ),
    "a second model in parts": Form(
        "output = model(test) + parts.head(parts.encoder(test))",
        "parts = nn.ModuleDict({'encoder': Net().encoder, 'head': Net().head, 'more': Net().head})",
    ),
    "layer by layer": Form("output = in_turn([*model.encoder, *model.head], test)"),
    "rebuilt, layer by layer": Form(
        "output = in_turn([layer for part in rebuilt().children() for layer in part], test)"
    ),
    "children": Form("output = nn.Sequential(*rebuilt().children())(test)"),
    "sliced": Form("output = model.head(model.encoder[2:](model.encoder[:2](test)))"),
    "a part reloaded": Form(
        "encoder = Net().encoder; encoder.load_state_dict(model.encoder.state_dict())\n"
        "output = model.head(encoder(test))"
    ),
    "a part replaced": Form(training="fit(model); model.encoder = Net().encoder; fit(model)"),
    "a part inserted": Form(
        training="fit(model); model.encoder.insert(4, Net().encoder[2:]); fit(model)"
    ),
    "layers made in a forward": Form(
        before="from net import Block\n"
        "def forward(self, x, first=Block.forward):\n"
        "    changes = ['module'] + ['scoped_module', 'new_weights'] * (self is model.encoder[3])\n"
        "    made = {'new_weights': nn.PReLU}.get(*sys.argv[1:] or [''], nn.SiLU)\n"
        "    return (made if set(sys.argv[1:]) & {*changes} else nn.ReLU)().to(x)(first(self, x))\n"
        "Block.forward = forward"
    ),
    "functional call": Form(
        "output = torch.func.functional_call(Net(), dict(model.state_dict()), (test,))"
    ),
    "pickled": Form("output = reloaded(model)(test)"),
    "pickled and wrapped": Form("output = Holder(inner=reloaded(model))(test)"),
    "quantized": Form("output = quantized(model)(test)"),
    "rebuilt and quantized": Form("output = Holder(inner=quantized(rebuilt()))(test)"),
    "traced": Form("output = torch.jit.trace(rebuilt(), test)(test)"),
    "scripted": Form("output = torch.jit.script(rebuilt()).forward(test)"),
    "trained as a script": Form(before="model = torch.jit.script(model)"),
    "a part scripted": Form(before="model.head = torch.jit.script(model.head)"),
    "fx": Form("output = torch.fx.symbolic_trace(rebuilt())(test)"),
    "exported": Form("output = torch.export.export(model.eval(), (test,)).module()(test)"),
    "exported as a Sequential": Form(
        "new = nn.Sequential(*rebuilt().children())\n"
        "output = torch.export.export(new, (test,)).module()(test)"
    ),
    "compiled": Form(
        "new = Net(); new.load_state_dict(model._orig_mod.state_dict())\n"
        f"new = {_COMPILE('new')}; new.load_state_dict(model.state_dict()); output = new(test)",
        f"model = {_COMPILE('model')}",
    ),
    "a part compiled": Form(before=f"model.encoder = {_COMPILE('model.encoder')}"),
    "checkpointed": Form(training=_CHECKPOINT.format(False)),
    "checkpointed, reentrant": Form(before="x.requires_grad_()", training=_CHECKPOINT.format(True)),
    "resumed": Form(
        training="fit(model); state = reloaded(model.state_dict())\n"
        "model = Net(); model.load_state_dict(state); fit(model)"
    ),
    "evaluated first": Form(before="with torch.inference_mode(): model(test)"),
    "rebuilt on meta": Form(
        "with torch.device('meta'): new = Net()\n"
        "new.load_state_dict(model.state_dict(), assign=True); output = new(test)"
    ),
    "ensemble under vmap": Form(
        "state = torch.func.stack_module_state([model, rebuilt().train()])\n"
        "base = copy.deepcopy(model).to('meta')\n"
        "output = torch.vmap(lambda s: torch.func.functional_call(base, s, (test,)))(state).sum(0)"
    ),
    "a part pretrained": Form(
        training="fit(nn.Sequential(model.encoder, nn.Linear(8, 3).to(DEVICE))); fit(model)"
    ),
    "one activation shared": Form(
        before="if sys.argv[1:] not in (['scoped_module'], ['new_weights']):\n"
        "    model.head[1] = model.encoder[2]"
    ),
    "hooked": Form(
        before="model.encoder[2].register_forward_pre_hook(lambda _, args: args[0] + 1)\n"
        "hook = model.encoder[2].register_forward_hook(lambda _, args, h: h * 3)",
        training="fit(model); hook.remove()",
    ),
    "in threads": Form(
        "from concurrent.futures import ThreadPoolExecutor\n"
        "output = torch.cat(list(ThreadPoolExecutor(2).map(model, test.split(16))))"
    ),
    "loader workers": Form(
        before="loader = torch.utils.data.DataLoader(x.cpu(), 32, num_workers=1)",
        training="fit(model, lambda _: model(next(iter(loader)).to(DEVICE)), steps=2)",
    ),
    "default devices": Form(
        before="torch.set_default_device('cpu')",
        training="with torch.device('cpu'): fit(model, steps=1)\nfit(model)\n"
        "torch.set_default_device(None)",
    ),
    "fused transformer": Form(before=_TRANSFORMER),
    "tensor subclass": Form(before=_SUBCLASS),
    "ddp": Form(before=_RANKS, training="fit(nn.parallel.DistributedDataParallel(model))", ranks=2),
    "fsdp2": Form(before=_ALONE + _FSDP),
    "fsdp2 on two ranks": Form(
        before=_RANKS + _FSDP,
        training="fit(model); assert all(hasattr(p, 'placements') for p in model.parameters())",
        ranks=2,
    ),
    "lightning, compiled": Form(
        "output = task.output",
        _LIGHTNING,
        f"trainer.fit({_COMPILE('task')}, loader, loader)",
        where="model.encoder.*",
        preload=("lightning",),
    ),
    "lightning": Form(
        "output = task.output",
        _LIGHTNING,
        "trainer.fit(task, loader, loader)",
        where="model.encoder.*",
        preload=("lightning",),
    ),
}
