"""Modes, transforms, dtypes, layouts and errors. The references are closed forms in PyTorch."""

from functools import partial

import numpy as np
import pytest
import scipy.special
import torch
from torch.func import grad, vmap
from torch.testing import assert_close

from nthgrad import special
from nthgrad.special._elliptic.form import PARAMETERS
from tests.contract import Contract
from tests.derivatives import (
    assert_matches_float64,
    assert_same_derivatives,
    nested,
    value_and_gradients,
)
from tests.memory import expanded, reversed_axes, spaced


def rc_by_rj(x, y):
    """RJ(x, y, y, y) = 3 (RC(x, y) − √x / y) / (2 (y − x))."""
    return special.elliprj(x, y, y, y) * (y - x) / 1.5 + x.sqrt() / y


def rc(x, y):
    return ((y - x) / x).sqrt().atan() / (y - x).sqrt()


def pi_at_zero(n, phi):
    return ((1 - n).sqrt() * phi.tan()).atan() / (1 - n).sqrt()


def _uniform(low, *shape, dtype=torch.float64):
    return low + 0.8 * torch.rand(shape, dtype=dtype)


@pytest.fixture(params=["carlson", "legendre", "complex"])
def case(request):
    if request.param == "legendre":
        return (
            lambda n, phi: special.ellippiinc(n, phi, 0),
            pi_at_zero,
            [_uniform(-1, 2, 1), _uniform(0, 3)],
        )
    dtype = torch.complex128 if request.param == "complex" else torch.float64
    return special.elliprc, rc, [_uniform(1, 2, 1, dtype=dtype), _uniform(3, 3, dtype=dtype)]


class TestContract(Contract):
    @pytest.fixture
    def case(self):
        ours = partial(special.ellippiinc, m=0)
        return ours, pi_at_zero, [_uniform(-1, 2, 3, 2), _uniform(0, 2, 3, 2)]

    @pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
    def test_dtypes(self, backend, case, dtype):
        """Unlike the others' data, the first argument does not decide a mix of dtypes."""
        ours, reference, arguments = case
        assert_matches_float64(ours, reference, [argument.to(dtype) for argument in arguments])


@pytest.mark.parametrize("modes", ["ff", "rr", "frrf", "rfrfr"])
def test_nested_modes_with_broadcasting(case, modes):
    assert_same_derivatives(*case, modes)


def test_one_tensor_in_several_places():
    arguments = [_uniform(1, 3), _uniform(3, 3)]
    assert_close(nested(rc_by_rj, arguments, "rfr"), nested(rc, arguments, "rfr"))


def test_vmap_equals_a_loop(case):
    ours, reference, (first, second) = case
    stacked = torch.stack([second, second + 0.1], 1)

    def mapped(function):
        slope = grad(lambda *given: function(*given).abs().sum(), (0, 1))
        return vmap(lambda *given: (function(*given), slope(*given)), (None, 1))(first, stacked)

    assert_close(mapped(ours), mapped(reference))


def test_compile_with_numbers_and_a_nested_gradient():
    torch.compiler.reset()

    def curvature(function):
        return lambda x, y: grad(grad(lambda x: function(x, y) * special.ellipe(1)))(x)

    compiled = torch.compile(curvature(special.elliprc), fullgraph=True, backend="aot_eager")
    x = torch.tensor(0.5, dtype=torch.float64)
    for y in (2.0, 3.0, 4.5):
        assert_close(compiled(x, y), curvature(rc)(x, y))


@pytest.mark.slow
def test_inductor(case):
    torch.compiler.reset()
    ours, reference, arguments = case
    compiled = torch.compile(ours, fullgraph=True)
    assert_close(
        value_and_gradients(compiled, *arguments), value_and_gradients(reference, *arguments)
    )


def test_complex_arguments_compile():
    torch.compiler.reset()
    arguments = [_uniform(low, 3, dtype=torch.complex128) for low in (1, 3)]
    compiled = torch.compile(special.elliprc, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_close(value_and_gradients(compiled, *arguments), value_and_gradients(rc, *arguments))


def test_export(case):
    ours, reference, arguments = case
    module = type("Module", (torch.nn.Module,), {"forward": lambda self, a, b: ours(a, b)})()
    exported = torch.export.export(module, (*arguments,)).module()
    assert_close(
        value_and_gradients(exported, *arguments), value_and_gradients(reference, *arguments)
    )


@pytest.mark.parametrize("name", ["elliprf", "elliprj", "ellipeinc"])
def test_float32_is_rounded_once(backend, name):
    arguments = [torch.rand(999) for _ in PARAMETERS[name]]
    expected = getattr(scipy.special, name)(*(argument.double().numpy() for argument in arguments))
    got = getattr(special, name)(*arguments)
    assert got.dtype == torch.float32
    np.testing.assert_allclose(got.double().numpy(), expected, rtol=7e-8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.complex64])
def test_narrow_dtypes_and_their_gradients(dtype):
    arguments = [_uniform(1, 9).to(dtype), _uniform(3, 9).to(dtype)]
    wide = [argument.to(torch.promote_types(dtype, torch.float64)) for argument in arguments]
    got = value_and_gradients(special.elliprc, *arguments)
    expected = [tensor.to(dtype) for tensor in value_and_gradients(rc, *wide)]
    assert_close([*got], expected, rtol=torch.finfo(dtype).eps, atol=0)


def test_dtypes_are_promoted_as_in_torch_special():
    kinds = [torch.bool, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64]
    tensors = [torch.ones(shape, dtype=dtype) for dtype in kinds for shape in ((), (2,))]
    for x in tensors:
        for y in (*tensors, 2, 2.5, True, np.float32(2)):
            assert special.elliprc(x, y).dtype == torch.special.xlogy(x, y).dtype, (x, y)
    assert special.elliprc(1, 2).dtype == torch.float32
    assert special.elliprc(torch.ones(2, dtype=torch.float64), 2j).dtype == torch.complex128
    assert (
        special.elliprc(torch.ones(2), torch.tensor(2j, dtype=torch.cdouble)).dtype == torch.cfloat
    )


def test_numbers_keep_their_digits_beside_float64():
    one = torch.ones((), dtype=torch.float64)
    assert special.elliprc(one * 0.1, 0.1).item() == pytest.approx(0.1**-0.5, rel=1e-15)
    assert special.elliprc(one * 1e60, 10**60).item() == pytest.approx(1e-30, rel=1e-15, abs=0)
    assert special.elliprc(one.float(), 1e60) == 0


@pytest.mark.parametrize("layout", [reversed_axes, spaced, expanded])
def test_strides(backend, layout):
    x, y = layout(_uniform(1, 5, 7)), _uniform(3, 7)
    for given in ((x, y), (x[:, 2], y[0]), (x[0], spaced(y))):
        assert_close(value_and_gradients(special.elliprc, *given), value_and_gradients(rc, *given))


def test_lazily_conjugated_and_negated_views():
    z = _uniform(1, 5, dtype=torch.complex128)
    assert_close(special.elliprc(z.conj(), 4), rc(z.conj(), 4))
    assert_close(special.elliprc(z.conj().imag + 1, 4), rc(1 - z.imag, 4))
    assert_close(special.ellipkinc(z.conj().imag, 0), -z.imag)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_empty_and_meta_tensors(backend, dtype):
    for phi in (torch.ones(0, 1, dtype=dtype), torch.ones(2, 1, dtype=dtype, device="meta")):
        m = phi.new_zeros(3)
        got = value_and_gradients(special.ellipeinc, phi, m)
        assert [t.shape for t in got] == [(len(phi), 3), phi.shape, m.shape]
        assert {(t.dtype, t.device) for t in got} == {(dtype, phi.device)}


def test_a_torch_function_mode_sees_the_call():
    seen = []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    m = torch.tensor(0.5)
    with Watch():
        special.ellipkinc(phi=1.0, m=m)
    assert seen == [special.ellipkinc]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([1.0], 1), TypeError, "ellipkinc: phi must be a tensor or a Python number, got list"),
        ((1, None), TypeError, "m must be a tensor or a Python number, got NoneType"),
        ((torch.ones(2), torch.ones(3)), ValueError, r"got phi of \(2,\), m of \(3,\)"),
        (
            (torch.ones(2), torch.ones(2, device="meta")),
            ValueError,
            "m must be on the device of phi",
        ),
        ((torch.eye(2).to_sparse(), 0), TypeError, "phi must be a dense tensor"),
        ((torch.eye(2).long().to_sparse(), 0), TypeError, "phi must be a dense tensor"),
        ((1, torch.ones(2).to(torch.float8_e5m2)), TypeError, "m must have dtype"),
    ],
)
def test_errors_name_the_argument(arguments, error, message):
    with pytest.raises(error, match=message):
        special.ellipkinc(*arguments)
