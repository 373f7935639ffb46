"""Giving each of ATen's operators a kernel for CUDA."""

import functools
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.utils import _pytree

from nthgrad._core.private import dispatcher
from tests.gpu.standin.native import LIBRARY

aten = torch.ops.aten
_library, _stood_in = torch.library.Library("aten", "IMPL"), set()

# These make a new header for the same memory, whatever its device.
_HEADERS = "as_strided view _reshape_alias unfold view_as_real view_as_complex set_.source_Tensor"
_HEADERS += " set_.source_Storage set_.source_Storage_storage_offset"
# Their kernels serve every device, and would break if they saw other tensors than the caller's.
_ON_ANY_DEVICE = {
    *("_fw_primal", "_make_dual", "_new_zeros_with_same_feature_meta", "_has_same_storage_numel"),
    *("_lazy_clone", "_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "lift_fresh"),
    *("is_pinned", "set_", "_foreach_mm", "_efficientzerotensor"),
}


def kernel(name, key="CUDA"):
    """Register a function of CUDA tensors as an operator's kernel."""

    def register(function):
        _stood_in.add(name)
        _library.impl(name, function, key)
        return function

    return register


def on_host(function):
    """Return `function` for CUDA tensors. It runs on copies, as ordinary code in plain PyTorch."""

    def unrepaired(*args, **kwargs):
        with dispatcher.passing():
            return function(*args, **kwargs)

    @functools.wraps(function)
    def run(*args, **kwargs):
        device = next(t.device for t in _pytree.tree_leaves(args) if isinstance(t, torch.Tensor))
        args, kwargs = _pytree.tree_map_only(torch.Tensor, _copy_on_host, (args, kwargs))
        with ThreadPoolExecutor(1) as pool:  # This thread has autograd switched off.
            results = pool.submit(unrepaired, *args, **kwargs).result()
        return _pytree.tree_map_only(torch.Tensor, lambda t: t.detach().to(device), results)

    return run


def _copy_on_host(tensor):
    return tensor.to("cpu", copy=True).detach()


def gradients(function, inputs, cotangents):
    """Return autograd's gradients in all `inputs`, from the cotangents that are defined."""
    leaves = [tensor.requires_grad_() for tensor in inputs]
    pairs = zip(function(*leaves), cotangents, strict=False)
    total = sum((output * cotangent).sum() for output, cotangent in pairs if cotangent is not None)
    return torch.autograd.grad(total, leaves, materialize_grads=True)


def _overload(name):
    base, _, overload = name.partition(".")
    return getattr(getattr(aten, base), overload or "default")


def borrow_the_others():
    """Every operator with no stand-in so far gets the CPU's kernel."""
    on_cpu = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    for name in _HEADERS.split():
        kernel(name)(functools.partial(_overload(name).redispatch, on_cpu))
    keys = "CPU", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"
    for full in torch._C._dispatch_get_all_op_names():
        space, _, name = full.partition("::")
        base = name.partition(".")[0]
        if space != "aten" or name in _stood_in or base in _ON_ANY_DEVICE or "sparse" in base:
            continue
        if any(torch._C._dispatch_has_kernel_for_dispatch_key(full, key) for key in keys):
            operator = _overload(name)
            is_reshape = torch.Tag.inplace_view in operator.tags and "resize" not in base
            if not (operator.is_view or is_reshape):
                LIBRARY.borrow_cpu_kernel(name.encode())
