"""Every attribute of another package that seedtrial replaces, each with its reason and its undo.

Importing this patches nothing, and it needs only the standard library. A function that a rewrite
names is not listed here: `rewriting/interception.py` takes its calls.
"""

import functools
import importlib.machinery
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Any

INITIALISERS = (
    "uniform_", "normal_", "trunc_normal_", "kaiming_uniform_", "kaiming_normal_",
    "xavier_uniform_", "xavier_normal_", "orthogonal_",
)  # fmt: skip

DROPOUTS = tuple(
    f"{name}dropout{end}"
    for name in ("", "feature_", "alpha_", "feature_alpha_")
    for end in ("", "_")
)

_ORT = "onnxruntime.capi.onnxruntime_inference_collection"
_EXECUTORCH = "executorch.extension.pybindings.portable_lib"
RUNTIME_CALLS = (
    f"{_ORT}:Session.run",
    "openvino._ov_api:InferRequest.infer",
    "executorch.runtime:Method.execute",
    *(f"{_EXECUTORCH}:ExecuTorchModule.{name}" for name in ("forward", "run_method", "__call__")),
)
UNWATCHED_CALLS = (
    *(f"{_ORT}:Session.run_{how}" for how in ("async", "with_iobinding", "with_ort_values")),
    *(f"openvino._ov_api:{kind}.start_async" for kind in ("InferRequest", "AsyncInferQueue")),
)
"""Their outputs arrive later, or elsewhere."""
RUNTIME_LOADS = (
    f"{_ORT}:InferenceSession.__init__",
    "openvino._ov_api:Core.read_model",
    "openvino._ov_api:Core.compile_model",
    "executorch.runtime:Runtime.load_program",
    f"{_EXECUTORCH}:_load_for_executorch",
)

# Each key is MODULE:ATTRIBUTE. A key of several names is one function, which pickle needs to
# stay one.
_BY_REASON = {
    "Act on a module as soon as the script imports it": ["importlib._bootstrap:_load_unlocked"],
    # What a run depends on
    "Stale bytecode would hide a quick edit": ["importlib.machinery:SourceFileLoader.get_code"],
    "Record the variables that a run reads": ["os:_Environ.__getitem__"],
    "Record the paths that a run asks about": [
        "os.path:exists genericpath:exists",
        "os.path:isfile genericpath:isfile",
        "os.path:isdir genericpath:isdir",
        "pathlib:Path.is_dir",
        "os:readlink",
        "pathlib:Path.exists",
        "pathlib:Path.is_file",
    ],
    "Record the files that native code opens, and warn of a model saved without its swap": [
        "torch:save",
        "safetensors:serialize_file",
        "safetensors:safe_open",
    ],
    "Report from a process that ends without its exit handlers": ["os:_exit"],
    "Report the error that ends a rank": ["sys:excepthook"],
    # Seeds
    "Mix in the run's seed, and tell whether the code is seeded or an evaluation is random": [
        "random:seed",
        "numpy.random:seed",
        "torch:manual_seed torch.random:manual_seed",
        "torch.cuda:manual_seed",
        "torch.cuda:manual_seed_all",
    ],
    "Seed a spawned worker once it knows its name": ["multiprocessing.spawn:prepare"],
    "Tell whether an evaluation is random": [
        "numpy.random:default_rng",
        "torch:seed",
        "torch:multinomial",
        "torch:Tensor.multinomial",
        *(f"torch.nn.init:{name}" for name in INITIALISERS),
        "torch.utils.data.dataloader:_BaseDataLoaderIter.__init__",
        "torch.utils.data._utils.fetch:_MapDatasetFetcher.fetch",
        "torch.utils.data._utils.fetch:_IterableDatasetFetcher.fetch",
    ],
    # The tap's events
    "Hear each call of a model": ["torch.nn:Module.__call__"],
    "Hear the calls of a model's other methods": ["torch.nn:Module.__init__"],
    "Hear each backward pass": ["torch.autograd:backward"],
    "Hear a loss before it is scaled": ["torch.amp:GradScaler.scale"],
    "Hear a process join a group": ["torch.distributed.distributed_c10d:_update_default_pg"],
    "Know the optimizers and their weights": ["torch.optim:Optimizer.__init__"],
    "Tell whether a gradient is differentiated": ["torch.autograd:grad"],
    "Try a module swap beside the run, for diff --whole-run": ["torch.nn:Module._call_impl"],
    "Hear a step that a gradient scaler skips": ["torch.amp:GradScaler.step"],
    "Compare two runs with dropout off": [
        *(f"torch._VF:{name}" for name in DROPOUTS),
        "torch.nn.functional:scaled_dot_product_attention",
    ],
    # Swaps
    "Compiling may undo the op under test": ["torch:compile"],
    "Keep a function swap in force when a block is computed again": [
        "torch.utils.checkpoint:CheckpointFunction.apply",
        "torch.utils.checkpoint:_checkpoint_without_reentrant_generator",
        "torch.utils.checkpoint:_checkpoint_without_reentrant_generator_impl",
    ],
    "Warn of TorchScript, which no swap reaches": [
        "torch._C:ScriptFunction.__call__",
        "torch._C:ScriptMethod.__call__",
    ],
    "Watch a model that the script runs in another runtime, where no swap reaches": [
        *RUNTIME_CALLS,
        *UNWATCHED_CALLS,
    ],
    "Record the files that another runtime reads, and the precision that it chooses": [
        *RUNTIME_LOADS
    ],
    "Swap modules before the model is turned into a graph": [
        "torch.jit:script",
        "torch.jit:trace_module torch.jit._trace:trace_module",
        "torch.export:export",
        "torch.onnx:export",
        "torch.fx:Tracer.trace",
        "torch.fx:Tracer.is_leaf_module",
    ],
    "Swap modules before anything keeps the old ones or their weights": [
        "torch.nn.parallel:DistributedDataParallel.__init__",
        "torch.distributed.fsdp:fully_shard",
        "torch.distributed._composable.fsdp:fully_shard",
        "torch.cuda:make_graphed_callables torch.cuda.graphs:make_graphed_callables",
        "torch.nn:Module.parameters",
        "torch.nn:Module.named_parameters",
        "torch.nn:Module.requires_grad_",
    ],
    "Take a swap along to a copy, or to a model that is given the weights": [
        "torch.nn:Module.__getstate__",
        "torch.nn:Module.__setstate__",
        "torch.nn:Module.state_dict",
        "torch.nn:Module.load_state_dict",
    ],
    # Devices and ranks
    "Nothing may wait for the device while a graph is captured": [
        "torch.cuda:CUDAGraph.capture_begin",
        "torch.cuda:CUDAGraph.capture_end",
    ],
    "A call that is split over several GPUs is one call, and each replica has the swaps": [
        "torch.nn:DataParallel.forward",
        "torch.nn.parallel:data_parallel",
        "torch.nn.parallel:replicate torch.nn.parallel.data_parallel:replicate",
    ],
    "Runs that need the same port take turns, or move to another": [
        "torch.distributed:TCPStore.__init__"
    ],
    "Metal is not safe after a fork": ["torch.backends.mps:is_available", "torch.mps:is_available"],
}
_NOT_IN_EVERY_VERSION = (
    *RUNTIME_CALLS,
    *UNWATCHED_CALLS,
    *RUNTIME_LOADS,
    "torch.distributed.fsdp:fully_shard",
    "torch.mps:is_available",
    "torch.utils.checkpoint:_checkpoint_without_reentrant_generator_impl",
)
REASONS = {name: reason for reason, names in _BY_REASON.items() for name in names}
_KEYS = {key.split()[0]: key for key in REASONS}

Wrapper = Callable[..., Any]
"""Is called with the original, and then the caller's arguments."""
Undo = Callable[[], None]


class _Patch:
    """One attribute and its wrappers. The last to be added is the first to be called."""

    def __init__(self, key: str) -> None:
        self._names, self.wrappers = key.split(), list[Wrapper]()
        self._in_place: Callable[..., Any] | None = None
        self._original: Any = None
        self._own: Any = None
        """The original as its owner held it. None if a class only inherits it."""

    def update(self) -> None:
        """Make the attribute agree with `wrappers`."""
        if self.wrappers and not self._in_place and self._exists():
            self._install()
        if not self._in_place:
            return
        self._call = self._original
        for wrapper in self.wrappers:
            self._call = functools.partial(wrapper, self._call)
        places = list(map(_owner_and_attribute, self._names))
        # Another package may have wrapped ours in turn. Then ours stays, and passes calls on.
        if not self.wrappers and all(getattr(*place) is self._in_place for place in places):
            self._in_place = None
            for place in places:
                setattr(*place, self._own) if self._own else delattr(*place)

    def _exists(self) -> bool:
        with suppress(AttributeError):
            return self._names[0] not in _NOT_IN_EVERY_VERSION or hasattr(
                *_owner_and_attribute(self._names[0])
            )
        return False

    def _install(self) -> None:
        owner, attribute = _owner_and_attribute(self._names[0])
        self._original = self._call = getattr(owner, attribute)
        self._own = vars(owner).get(attribute)

        @functools.wraps(self._original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return self._call(*args, **kwargs)

        self._in_place = _hidden_like(patched, self._original)
        for name in self._names:
            setattr(*_owner_and_attribute(name), patched)


_patches: dict[str, _Patch] = {}
_waiting: dict[str, list[Callable[[], None]]] = {}


def patch(name: str, wrapper: Wrapper) -> Undo:
    """Wrap a listed attribute, now or as soon as its module is imported."""
    one = _patches.setdefault(name, _Patch(_KEYS[name]))
    one.wrappers.append(wrapper)
    when_imported(name.partition(":")[0], one.update)

    def undo() -> None:
        if wrapper in one.wrappers:
            one.wrappers.remove(wrapper)
            one.update()

    return undo


@contextmanager
def suspended(name: str) -> Iterator[None]:
    """The attribute as it was, for a while."""
    one = _patches.get(name) or _Patch(_KEYS[name])
    wrappers, one.wrappers = one.wrappers, []
    one.update()
    try:
        yield
    finally:
        one.wrappers = wrappers
        one.update()


def in_force() -> list[str]:
    return [name for name, one in _patches.items() if one.wrappers]


def when_imported(name: str, action: Callable[[], None]) -> None:
    """Act on a module as soon as it has been imported, without importing it."""
    module = sys.modules.get(name)
    if module and not getattr(getattr(module, "__spec__", None), "_initializing", False):
        action()
        return
    if not _waiting:  # every import ends there, whichever finder and loader it used
        load = getattr(*_owner_and_attribute("importlib._bootstrap:_load_unlocked"))
        patch("importlib._bootstrap:_load_unlocked", _hidden_like(_load_and_act, load))
    _waiting.setdefault(name, []).append(action)


def _load_and_act(load: Callable[..., ModuleType], spec: importlib.machinery.ModuleSpec) -> Any:
    module, actions = load(spec), _waiting.get(spec.name, [])
    while actions:
        actions.pop(0)()
    return module


def _hidden_like(function: Callable[..., Any], original: Any) -> Callable[..., Any]:
    """Warnings skip the import system's frames, and know them by their file's name."""
    file = getattr(getattr(original, "__code__", None), "co_filename", "")
    if "importlib._bootstrap>" in file:
        function.__code__ = function.__code__.replace(co_filename=file)
    return function


def _owner_and_attribute(name: str) -> tuple[Any, str]:
    module, _, path = name.partition(":")
    *classes, attribute = path.split(".")
    return functools.reduce(getattr, classes, sys.modules[module]), attribute
