"""PyTorch's own operators under the checker, to order 3, outside `any_order` and inside it.

    python -m benchmarks.audit [WORD ...]

The calls are those of PyTorch's OpInfo database for `nn.functional` and `linalg`.
"""

import multiprocessing
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch import Tensor
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree

import nthgrad
from benchmarks.measure import print_table
from nthgrad import check
from tests.derivatives import nested

Call = tuple[Callable[..., Any], list[Tensor]]

ORDER, SAMPLES, MOST_ELEMENTS = 3, 2, 2000
ENTRIES = {
    entry.full_name: entry
    for entry in op_db
    if entry.name.startswith(("nn.functional.", "linalg."))
    and entry.supports_autograd
    and torch.float64 in entry.supported_backward_dtypes("cpu")
}


def calls(entry: Any) -> Iterator[Call]:
    """Yield a few of an entry's samples, from all through its list, as functions of tensors."""
    torch.manual_seed(0)
    found = []
    for sample in entry.sample_inputs("cpu", torch.float64, requires_grad=True):
        leaves, structure = _pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
        free = [n for n, leaf in enumerate(leaves) if getattr(leaf, "requires_grad", False)]
        sizes = [leaves[n].numel() for n in free]
        if free and min(sizes) and 1 < sum(sizes) <= MOST_ELEMENTS:
            found.append((sample, leaves, structure, free))
    chosen = sorted({len(found) * (2 * n + 1) // (2 * SAMPLES) for n in range(SAMPLES)})
    for sample, leaves, structure, free in (found[n] for n in chosen if found):

        def call(*tensors: Tensor, fixed: Any = (sample, leaves, structure, free)) -> Any:
            sample, leaves, structure, free = fixed
            given = dict(zip(free, tensors, strict=True))
            parts = [given.get(n, leaf) for n, leaf in enumerate(leaves)]
            first, args, kwargs = _pytree.tree_unflatten(parts, structure)
            # These keep a matrix symmetric, and leave out what is not unique, such as a sign.
            result = entry.gradcheck_wrapper(entry.op, first, *args, **kwargs)
            return sample.output_process_fn_grad(result)

        # The samples reach ±9. That saturates a softmax, whose derivatives are then all rounding.
        scale = 0.125 if "attention" in entry.name else 1
        yield call, [scale * leaves[n].detach().contiguous() for n in free]


def short(chain: str) -> str:
    """Write "reverse over forward" as "rf"."""
    return "".join(mode[0] for mode in chain.split(" over "))


def is_confirmed(call: Call, chain: str) -> bool:
    """Ask again without the checker: hold the chain's last mode to one central difference."""
    function, point = call

    def floating(*tensors: Tensor) -> tuple[Tensor, ...]:
        outputs = [t for t in _pytree.tree_leaves(function(*tensors)) if t.numel()]
        real = [torch.view_as_real(t) if t.is_complex() else t for t in outputs]
        return (*(t for t in real if t.is_floating_point()),)

    def lower(t: Tensor) -> Tensor:
        moved = [x + t * direction for x, direction in zip(point, directions, strict=True)]
        parts = nested(floating, moved, chain[:0:-1])
        return torch.stack([(part + 1).atan().sum() for part in parts]).sum()

    directions, zero = [torch.randn_like(x) for x in point], torch.zeros((), dtype=torch.float64)
    measured = (lower(zero + 1e-6) - lower(zero - 1e-6)) / 2e-6
    claimed = (torch.func.jacrev if chain[0] == "r" else torch.func.jacfwd)(lower)(zero)
    return not torch.isclose(claimed, measured, rtol=1e-4, atol=1e-7)


def verdict(name: str) -> str:
    """Name the first chain of each kind of trouble."""
    kinds: dict[str, list[str]] = {}
    for call in calls(ENTRIES[name]):
        for row in check.derivatives(*call, ORDER).chains:
            kind, chain = row.status, short(row.chain)
            if kind == "unsupported" or row.detail == "raises an error":
                kind = "raises"
            elif kind == "fail":
                kind = "wrong, unconfirmed"
                with suppress(RuntimeError):  # `torch.func` does not take every operator.
                    kind = "wrong" if is_confirmed(call, chain) else kind
            kinds.setdefault(kind, []).append(chain)
    found = {kind: chains for kind, chains in kinds.items() if kind not in ("pass", "skipped")}
    words = "; ".join(f"{kind}: {min(found[kind], key=len)}" for kind in sorted(found))
    return words if kinds else "no small sample"


def audit(name: str) -> tuple[str, list[str]]:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    verdicts = []
    for block in (nullcontext, nthgrad.any_order):
        with block():
            verdicts.append(verdict(name))
    print(name, verdicts, file=sys.stderr, flush=True)
    return name, verdicts


def main() -> None:
    names = [name for name in ENTRIES if any(word in name for word in sys.argv[1:] or [""])]
    with multiprocessing.get_context("spawn").Pool(torch.get_num_threads()) as pool:
        results = dict(pool.imap(audit, names))
    rows = [[name, *(v or "right" for v in both)] for name, both in results.items() if any(both)]
    title = f"PyTorch {torch.__version__}: {len(rows)} of {len(names)} entries have a finding"
    print_table(title, ["operator", "outside the block", "inside"], rows)


if __name__ == "__main__":
    main()
