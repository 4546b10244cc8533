"""A CUDA device that is really the CPU, so that CUDA's autocast and our GPU branches apply.

The device refuses mixed devices and long sums in half precision. It counts operations, and the
times that the host would wait for a GPU. It runs no CUDA kernel. It changes torch's private state
for good, so it needs a process of its own.
"""

from collections import Counter
from contextlib import nullcontext
from functools import partial

import torch
from torch._C import _dispatch_has_kernel_for_dispatch_key as has_kernel
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

CUDA = torch.device("cuda", 0)
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
HALVES = (torch.bfloat16, torch.float16)
LONG_SUM = 32  # the most terms allowed in a half-precision sum; bfloat16 has 8 bits
LONG_COUNT = 256  # a sum of zeros and ones is exact in bfloat16 up to here
# Operations that make the host wait for the GPU, and operations that launch no kernel.
WAITS = {"nonzero", "_unique2", "unique_consecutive", "masked_select", "_local_scalar_dense"}
WAITS |= {"bincount", "equal", "is_nonzero"}
UNLAUNCHED = {"_unsafe_view", "lift_fresh", "_local_scalar_dense"}
PRODUCTS = {"mm", "bmm", "addmm", "convolution", "convolution_backward"}  # summed in float32


class OnGpu(torch.Tensor):
    """A CPU tensor that reports its device as cuda:0."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        self = cls._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device=CUDA, **layout
        )
        self.values_ = values
        return self

    @classmethod
    def __torch_dispatch__(cls, *call):
        return DEVICE.__torch_dispatch__(*call)

    def data_ptr(self):
        return self.values_.data_ptr()

    def tolist(self):
        DEVICE.waits["tolist"] += 1
        return self.values_.tolist()

    def __repr__(self):
        return f"OnGpu({self.values_})"


class Device(TorchDispatchMode):
    """Runs every operation on `OnGpu` tensors on the CPU, and checks and counts it."""

    def __init__(self):
        super().__init__()
        self.operations, self.waits = Counter(), Counter()
        self.graph = None  # the one that is being captured

    def switch_on(self):
        torch._C._ensureCUDADeviceGuardSet()
        torch._C._set_only_lift_cpu_tensors(True)
        torch.cuda._lazy_init = lambda: None
        torch.cuda.current_device = lambda: 0
        torch.cuda.amp.common.amp_definitely_not_available = lambda: False
        torch.cuda.is_bf16_supported = lambda *_, **__: True
        torch.backends.cudnn.enabled = False
        torch.autograd.set_multithreading_enabled(False)
        torch.__future__.set_overwrite_module_params_on_conversion(True)
        self.__enter__()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "prim":
            return CUDA
        name = function.overloadpacket.__name__
        kwargs = dict(kwargs or {})
        tensors = [each for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)]
        from_gpu = any(isinstance(each, OnGpu) for each in tensors)
        to_gpu = kwargs["device"].type == "cuda" if kwargs.get("device") else from_gpu
        if not (from_gpu or to_gpu):
            return function(*args, **kwargs)
        if torch.is_inference_mode_enabled() and has_kernel(function.name(), COMPOSITE):
            with self:  # as autograd does in the other modes
                return function._op_dk(COMPOSITE, *args, **kwargs)
        self._count(function, name, args, kwargs, tensors, to_gpu)

        plain, options = tree_map_only(OnGpu, lambda each: each.values_, (args, kwargs))
        if "device" in options:
            options["device"] = torch.device("cpu")
        _refuse_long_half_sums(name.strip("_"), plain)
        compute = function
        if name in PRODUCTS and not options and tensors[0].dtype in HALVES:
            assert len({each.dtype for each in tensors}) == 1, f"{name} of mixed dtypes"
            compute = partial(_in_float32, function, tensors[0].dtype)
        result = self.run(compute, plain, options, [t for t in tensors if isinstance(t, OnGpu)])
        if "empty" in name:  # so that a skipped Triton kernel leaves valid row indices
            result.zero_()
        if "out" in kwargs:
            return kwargs["out"]
        if function._schema.is_mutable and name.endswith("_") and torch.is_tensor(args[0]):
            if (args[0].shape, args[0].stride()) == (plain[0].shape, plain[0].stride()):
                return args[0]
            return return_and_correct_aliasing(function, args, kwargs, OnGpu(plain[0]))
        # A view is an inference tensor only if its base is.
        is_plain_view = function.is_view and not args[0].is_inference()
        with torch.inference_mode(False) if is_plain_view else nullcontext():
            return tree_map_only(torch.Tensor, OnGpu, result) if to_gpu else result

    def run(self, function, args, options, wrappers):
        """Call a function on the plain tensors of `wrappers`, and add it to any capture."""
        if self.graph is None:
            return function(*args, **options)
        self.graph.note(function, args, options, wrappers)
        result = function(*args, **options)
        self.graph.record(function, args, options, result)
        return result

    def _count(self, function, name, args, kwargs, tensors, to_gpu):
        on_host = any(each.dim() and not isinstance(each, OnGpu) for each in tensors)
        indexing = name.strip("_") in ("index", "index_put", "index_put_impl")
        if name in ("_to_copy", "copy_"):
            self.waits["copy"] += (on_host or not to_gpu) and not kwargs.get("non_blocking")
        elif indexing and isinstance(args[0], OnGpu):
            masks = any(each is not None and each.dtype == torch.bool for each in args[1])
            self.waits[name] += on_host or masks
        elif on_host:
            raise RuntimeError(f"{function} has tensors on both cuda:0 and the CPU.")
        self.waits[name] += name in WAITS
        self.operations[name] += not (function.is_view or name in UNLAUNCHED or "empty" in name)


def _in_float32(function, dtype, *args):
    result = function(*tree_map_only(torch.Tensor, torch.Tensor.float, args))
    return tree_map_only(torch.Tensor, lambda each: each.to(dtype), result)


def _refuse_long_half_sums(name, args):
    """Fail on a long half-precision sum by an operation that accumulates in its output's dtype."""
    if name == "index_add":
        places = args[2]
    elif name == "scatter_add" or (name == "scatter_reduce" and args[4] in ("sum", "mean")):
        places = args[2].movedim(args[1], 0).flatten(1)[:, :1] if args[2].dim() > 1 else args[2]
    elif name in ("index_put", "index_put_impl") and args[3:] and args[3]:
        given = [each for each in args[1] if each is not None and each.dtype != torch.bool]
        places = torch.stack(torch.broadcast_tensors(*given), -1).flatten(0, -2) if given else None
    elif name == "cumsum":
        places = torch.zeros(args[0].shape[args[1]])
    else:
        return
    if args[0].dtype in HALVES and places is not None and places.numel():
        longest = int(places.unique(dim=0, return_counts=True)[1].max())
        # The backward pass of a maximum counts its ties with a scatter_add.
        is_count = name == "scatter_add" and bool(((args[3] == 0) | (args[3] == 1)).all())
        limit = LONG_COUNT if is_count else LONG_SUM
        assert longest <= limit, f"{name} adds {longest} terms in {args[0].dtype}."


DEVICE = Device()
