"""Giving each CUDA kernel's work to the CPU's kernel, on the same memory.

What a GPU would refuse is refused, as CUDA's documentation has it: mixed devices, a generator of
the CPU, a wait during a capture, and all work after a device-side assert.
"""

import functools
import threading
import warnings
from contextlib import contextmanager

import fakecuda
import torch
import torch.cuda.nccl
from torch.utils._pytree import tree_leaves, tree_map

_LAUNCH_NO_KERNEL = (
    "empty", "resize_", "set_", "record_stream", "is_set_to", "as_strided", "view",
    "_reshape_alias", "unfold", "_efficientzero", "_fused_sdp_choice",
)  # fmt: skip
_CHOOSE_A_KERNEL = ("copy_", "convolution", "convolution_backward")
_TAKE_CPU_TENSORS = ("copy_", "index", "_index_put_impl_", "_ctc_loss")
_WAIT = ("_local_scalar_dense", "nonzero", "equal", "bincount", "masked_select", "_unique2")
_ASSERT_ON_THE_DEVICE = (
    "index", "index_select", "gather", "nll_loss_forward", "nll_loss2d_forward",
    "binary_cross_entropy", "multinomial",
)  # fmt: skip
_MAY_GET_A_NUMBER = ("remainder", "remainder_", "fmod", "bitwise_and", "bitwise_or")

_KEY = torch._C.DispatchKey
_ABOVE_KERNELS = (
    torch._C.DispatchKeySet(_KEY.AutocastCPU)
    .add(_KEY.AutocastCUDA)
    .add(_KEY.AutogradFunctionality)
    .add(_KEY.ADInplaceOrView)
)
_library = torch.library.Library("aten", "IMPL")
_failed_asserts = []
_one_draw_at_a_time = threading.RLock()  # all devices borrow the CPU's one generator


def install():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for full_name in torch._C._dispatch_get_all_op_names():
            space, _, rest = full_name.partition("::")
            name, _, overload = rest.partition(".")
            has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "CUDA")
            if space == "aten" and not name.startswith(_LAUNCH_NO_KERNEL):
                if has_kernel or name in _CHOOSE_A_KERNEL:
                    op = getattr(getattr(torch.ops.aten, name), overload or "default")
                    kernel = functools.partial(_launch, op, name)
                    _library.impl(op, kernel, "CUDA", allow_override=True)
    torch._C._set_cudnn_enabled(False)
    torch._C._jit_override_can_fuse_on_gpu(False)
    for kind in ("flash", "mem_efficient", "cudnn"):
        getattr(torch.backends.cuda, f"enable_{kind}_sdp")(False)
    torch.cuda.nccl.is_available = lambda _: False  # DataParallel then copies by itself
    torch._C._broadcast_coalesced = lambda tensors, devices, _: [
        [tensor.detach().to(device) for tensor in tensors] for device in devices
    ]


def _launch(op, name, /, *args, **kwargs):
    if _failed_asserts:
        raise torch.AcceleratorError("CUDA error: device-side assert triggered")
    with torch._C.DisableTorchFunction(), torch._C._ExcludeDispatchKeyGuard(_ABOVE_KERNELS):
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        devices = {x.device for x in tensors if x.ndim or x.is_cuda}
        if len(devices) > 1 and name not in _TAKE_CPU_TENSORS:
            raise RuntimeError(f"Expected all tensors to be on the same device: {devices} in {op}")
        device = next((x.device for x in tensors if x.is_cuda), kwargs.get("device"))
        if _waits(name, args):
            fakecuda.syncs += 1
            torch.cuda.current_stream(device).synchronize()
        if torch.cuda.is_current_stream_capturing():
            fakecuda.captured.append(name)
        try:
            return _on_the_cpu(op, name, device, args, kwargs)
        except (IndexError, RuntimeError) as error:
            is_about_a_value = any(w in str(error) for w in ("out of", "between", "probability"))
            if name in _ASSERT_ON_THE_DEVICE and is_about_a_value:
                _failed_asserts.append(error)
                raise torch.AcceleratorError("CUDA error: device-side assert triggered") from None
            raise


def _waits(name, args):
    if name != "copy_":
        return name in _WAIT
    to, source, *non_blocking = args
    return not to.is_cuda or not (source.is_cuda or any(non_blocking))


def _on_the_cpu(op, name, device, args, kwargs):
    outs = [argument.name for argument in op._schema.arguments if argument.is_out]
    cpu_args, cpu_kwargs = tree_map(_cpu_view, (args, kwargs))
    for out in outs:  # a view cannot be resized
        cpu_kwargs[out] = tree_map(torch.clone, cpu_kwargs[out])
    given = zip(tree_leaves((args, kwargs)), tree_leaves((cpu_args, cpu_kwargs)), strict=True)
    originals = {id(view): original for original, view in given}

    if torch.Tag.nondeterministic_seeded in op.tags:
        with _one_draw_at_a_time, _drawing_from(cpu_kwargs.pop("generator", None), device):
            result = op(*cpu_args, **cpu_kwargs)
    else:
        result = _compute(op, name, cpu_args, cpu_kwargs)
    for out in outs:
        for tensor, values in zip(
            *(tree_leaves(k[out]) for k in (kwargs, cpu_kwargs)), strict=True
        ):
            _cpu_view(tensor.resize_(values.shape)).copy_(values)

    def on_the_device(value):
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) in originals:
            return originals[id(value)]
        new = torch.empty_like(value, device=device)
        _cpu_view(new).copy_(value)
        return new

    return tree_map(on_the_device, result)


def _compute(op, name, args, kwargs):
    """Only CUDA's softmax widens its input, and narrows the gradient."""
    if name in ("_softmax", "_log_softmax") and args[2]:
        return op(args[0].float(), args[1], False, **kwargs)
    if name.endswith("softmax_backward_data") and args[3] != args[0].dtype:
        return op(*args[:3], args[0].dtype, **kwargs).to(args[3])
    return (op.overloadpacket if name in _MAY_GET_A_NUMBER else op)(*args, **kwargs)


def _cpu_view(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not (isinstance(value, torch.Tensor) and value.is_cuda):
        return value
    memory = value.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), torch.device("cpu"), memory.nbytes()
    )
    view = torch.empty(0, dtype=value.dtype, device="cpu")
    return view.set_(storage, value.storage_offset(), value.shape, value.stride())


@contextmanager
def _drawing_from(generator, device):
    """A CUDA generator is a seed and an offset, and leaves the CPU's generator alone."""
    generator = generator or torch.cuda.default_generators[device.index or 0]
    if generator.device.type != "cuda":
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    state, offset = torch.get_rng_state(), generator.get_offset()
    torch.default_generator.manual_seed(hash((generator.initial_seed(), offset)) % 2**32)
    generator.set_offset(offset + 4)
    try:
        yield
    finally:
        torch.set_rng_state(state)
