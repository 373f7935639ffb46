"""The calls in OpInfo, PyTorch's database of test samples, as functions of their tensors."""

import functools
import os
import re

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree

ENTRIES = {entry.full_name: entry for entry in op_db if entry.supports_autograd}
_MOST_ELEMENTS = 3000
DEVICE = os.environ.get("NTHGRAD_AUDIT_DEVICE", "cpu")  # The lines themselves stay on the CPU.
# Their further results are there for their backward, and count as constants.
_SAVES_STATISTICS = re.compile("native_.*_norm|_batch_norm_with_update")


def dtypes(name, wanted):
    return [dtype for dtype in wanted if dtype in ENTRIES[name].supported_backward_dtypes("cpu")]


def calls(name, dtype, count, has_size=True, has_dropout=True):
    """Yield up to `count` functions with their tensors, from all through an entry's samples."""
    torch.manual_seed(0)
    entry, found = ENTRIES[name], []
    for sample in entry.sample_inputs("cpu", dtype, requires_grad=True):
        if not has_dropout:
            sample.kwargs["dropout_p"] = 0.0
        leaves = _pytree.tree_leaves((sample.input, sample.args, sample.kwargs))
        sizes = [t.numel() for t in leaves if _is_free(t)]
        if sizes and (not has_size or (min(sizes) and sum(sizes) > 1)):
            found.append((sum(sizes), sample))
    most = max(_MOST_ELEMENTS, min((size for size, _ in found), default=0))
    found = [sample for size, sample in found if size <= most]
    for place in sorted({len(found) * (2 * n + 1) // (2 * count) for n in range(count) if found}):
        yield as_function(entry, found[place])


def _is_free(leaf):
    return getattr(leaf, "requires_grad", False) and leaf.layout == torch.strided


def as_function(entry, sample, is_free=_is_free):
    leaves, structure = _pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    free = [place for place, leaf in enumerate(leaves) if is_free(leaf)]
    # These keep a matrix Hermitian, and drop what a mask hides. The others would hide faults.
    wrapper = entry.gradcheck_wrapper
    if not any(word in wrapper.__name__ for word in ("hermitian", "masked")):
        wrapper = lambda operator, *args, **kwargs: operator(*args, **kwargs)  # noqa: E731

    def function(*tensors, in_place=False):
        return _moved(on_device(tensors, in_place), "cpu")

    def on_device(tensors, in_place):
        given = dict(zip(free, tensors, strict=True))
        parts = [given[n] if n in given else _fresh(leaf) for n, leaf in enumerate(leaves)]
        first, args, kwargs = _pytree.tree_unflatten(_moved(parts, DEVICE), structure)
        if in_place:
            return wrapper(entry.inplace_variant, first.clone(), *args, **kwargs)
        # This leaves out what is not unique, such as an eigenvector's sign.
        results = sample.output_process_fn_grad(wrapper(entry.op, first, *args, **kwargs))
        return results[0] if _SAVES_STATISTICS.search(entry.name) else results

    has_twin = entry.inplace_variant and entry.supports_inplace_autograd
    is_fit = has_twin and not sample.broadcasts_input and isinstance(sample.input, torch.Tensor)
    function.in_place = functools.partial(function, in_place=True) if is_fit else None
    return function, [leaves[place].detach() for place in free]


def _moved(tree, device):
    if DEVICE == "cpu":
        return tree
    return _pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), tree)


def _fresh(leaf):
    return leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf


def bad_calls(name):
    """Yield the calls that PyTorch's operator must refuse."""
    entry = ENTRIES[name]
    for bad in entry.error_inputs("cpu") if entry.error_inputs_func else ():
        if "out" not in bad.sample_input.kwargs:
            yield as_function(entry, bad.sample_input, _is_inexact)


def _is_inexact(leaf):
    return isinstance(leaf, torch.Tensor) and (leaf.is_floating_point() or leaf.is_complex())
