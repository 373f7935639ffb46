"""The problems that invite a silent wrong answer, again in kernels."""

from tests.compiled.kernels import compiling  # noqa: F401
from tests.solvers.test_traps import (  # noqa: F401
    pytestmark,
    test_a_brief_pulse_just_after_the_start,
    test_a_diode_from_no_voltage,
    test_a_leak_in_an_event,
    test_a_leak_spares_other_parameters_and_constant_terms,
    test_a_particle_bounces_off_a_thin_barrier,
    test_a_thin_barrier_backwards_in_a_batch_and_before_an_event,
    test_an_event_with_a_narrow_dip,
    test_no_step_crosses_a_pole,
    test_problems_that_are_not_separate,
    test_short_windows_whose_period_fits_the_span,
    test_what_has_no_height_still_has_a_derivative_in_it,
)
