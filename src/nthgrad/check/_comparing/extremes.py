"""Trying a kernel on other ranges of inputs. Nobody asked for those, so only large errors count."""

import dataclasses
from collections.abc import Iterable

import torch
from torch import Tensor

from nthgrad._implicit.calculus import is_continuous
from nthgrad.check._arguments import REVERSE
from nthgrad.check._calling.maps import Tensors, largest, summary, wide
from nthgrad.check._comparing import ranges
from nthgrad.check._comparing.difference import Difference, rms
from nthgrad.check._comparing.trial import Trial, TrialCall
from nthgrad.check._reports import causes
from nthgrad.check._reports.records import Failure

_LARGE = 0.01  # Of a result's size.
_HEADROOM = 8  # A result so close to its dtype's largest number may overflow on its way.
_TRIALS = 8
_TIED = 4.0  # Times its error of chance, a sum of gradients is wrong.


def try_ranges(
    trial: Trial, variants: Iterable[ranges.Variant], notes: list[str]
) -> dict[str, Tensor]:
    """Add the first failure to `trial`, and return the inputs that gave it."""
    subject, count = trial.ours.subject, len(trial.call.point)
    fixed = subject.fixed
    # With no backward, nothing tells data from constants.
    is_free = [True] * count + [not trial.order] * len(fixed)
    source = ranges.Ranges([*trial.call.point, *fixed.values()], is_free)
    sizes = [_size(result) for result in trial.truth]
    for variant in variants:
        if not (tensors := source.changed(variant)):
            continue
        changed = dict(zip(fixed, tensors[count:], strict=True))
        call = TrialCall(tensors[:count], trial.call.cotangents, changed)
        try:
            exact = trial.exact.run(call)
            slacks = _slacks(trial, variant, exact, sizes)
        except Exception:
            slacks = {}
        if not slacks:
            notes.append(f"Not tried, as the reference has no finite result: {variant.words}.")
            continue
        try:
            actual = trial.ours.run(call)
        except Exception as error:
            notes.append(f"It refuses {variant.words}: {summary(error)}")
            continue
        if failure := _failure(trial, variant, call, actual, exact, slacks):
            detail = f"With {variant.words}, {failure.detail}"
            trial.failures.append(dataclasses.replace(failure, detail=detail, range=variant.range))
            names = [*(slot.name for slot in trial.ours.map.inputs), *map(subject.names.get, fixed)]
            return {str(n): t.detach().cpu() for n, t in zip(names, tensors, strict=True)}
    return {}


def _slacks(
    trial: Trial, variant: ranges.Variant, exact: Tensors, sizes: list[float]
) -> dict[int, tuple[float, float]]:
    """Return an rtol and atol for each result that is inside the reference's domain."""
    like = [*trial.outputs.values(), *trial.call.point]
    slacks = {}
    for place, result in enumerate(exact):
        vector, is_output = wide(result), place < len(trial.outputs)
        if is_continuous(result) and result.numel():
            # An infinity is a singularity, unless it was there before or belongs to a masked row.
            is_due = is_output and (variant.range == "masked" or wide(trial.truth[place]).isinf())
            is_defined = bool((vector.isfinite() | (vector.isinf() & is_due)).all())
            if is_defined and largest(vector) < torch.finfo(like[place].dtype).max / _HEADROOM:
                # Nor does an error count that is rounding at the given inputs, as in exp(x) − 1.
                floor = trial.precision.inner * sizes[place]
                slacks[place] = _LARGE, _LARGE * _size(result) + floor
            elif is_output and not is_defined:
                return {}
        elif result.numel():
            slacks[place] = 0.0, 0.0
    return slacks


def _failure(
    trial: Trial,
    variant: ranges.Variant,
    call: TrialCall,
    actual: Tensors,
    exact: Tensors,
    slacks: dict[int, tuple[float, float]],
) -> Failure | None:
    if [t.shape for t in actual] != [t.shape for t in exact]:
        return Failure(0, "value", causes.STRUCTURE, "the results' shapes are not the reference's.")
    judged = trial.judged(call, actual, exact, slacks)
    doubtful = {place: each for place, each in judged.items() if each.excess > 1}
    peers = [trial.in_own_dtypes(call), *(trial.rounded(call) or ())] if doubtful else []
    for place, difference in doubtful.items():
        is_finite = bool(difference.error.isfinite().all())
        if any(peer and _breaks(peer[place].to(actual[place]), exact[place]) for peer in peers):
            continue
        # A kink has more sides than trials can show.
        if not (is_finite and difference.is_at_a_kink):
            trial.record(call, place, difference)
            failure = trial.failures.pop()
            if failure.cause != causes.CANCELLATION and _overflows(variant, difference):
                return dataclasses.replace(failure, cause=causes.OVERFLOW)
            return failure
    kinked = {place for place, each in judged.items() if each.is_at_a_kink}
    if variant.range == "ties" and kinked and len(slacks) == len(exact):
        return _wrong_shares(trial, call, actual, exact)
    return None


def _breaks(result: Tensor, exact: Tensor) -> bool:
    """Whether rounding takes the reference itself out of the dtype's range."""
    return not Difference("", result, exact).error.isfinite().all()


def _overflows(variant: ranges.Variant, difference: Difference) -> bool:
    """An overflow leaves numbers that are not finite, or zeros where it was divided by."""
    if not difference.error.isfinite().all():
        return variant.range in ranges.FAR
    return variant.range == "large" and bool(
        (difference.wrong.any()) and not difference.actual[difference.wrong].any()
    )


def _wrong_shares(trial: Trial, call: TrialCall, actual: Tensors, exact: Tensors) -> Failure | None:
    """Scaling all inputs keeps every tie. So that slope is the same however ties are shared."""
    count = len(trial.outputs)
    if not trial.order:
        return None

    def terms(results: Tensors) -> Tensor:
        pairs = zip(results[count:], call.point, strict=True)
        return torch.cat([wide(grad) * wide(x) for grad, x in pairs]).nan_to_num(0.0, 0.0, 0.0)

    got, wanted = float(terms(actual).sum()), float(terms(exact).sum())
    limit = _TIED * _LARGE * float(terms(exact).norm()) + _LARGE * abs(wanted)
    for _ in range(_TRIALS):
        if abs(got - wanted) <= limit or not (sides := trial.rounded(call)):
            return None
        limit = max(limit, *(_TIED * abs(float(terms(side).sum()) - wanted) for side in sides))
    detail = (
        "the shares of a tie do not add up: the slope along the inputs themselves is "
        f"{got:.4g}, and the reference's is {wanted:.4g}."
    )
    return Failure(1, REVERSE, causes.KINK, detail) if abs(got - wanted) > limit else None


def _size(result: Tensor) -> float:
    return rms(wide(result).nan_to_num_(0.0, 0.0, 0.0))
