"""The paper's formulas, corrected, as pure functions. `docs/theory.md` maps them to its equations.

A *bound* has explicit constants, a *rate* an unknown one, and an *estimate* plug-in values.
What can overflow is computed in logarithms, and `log=True` returns the logarithm.
"""

from dkjax.theory.approximation import approximation_bound, class_radii, error_gains, teacher_radii
from dkjax.theory.bounds import (
    bernstein_bound,
    contraction_bound,
    contraction_factor,
    contraction_tail_bound,
    delta1,
    delta2,
    erm_bound,
    erm_failure_bound,
    posterior_mean_bound,
    trivial_bound,
)
from dkjax.theory.capacity import log_covering_bound, log_prior_mass_bound, sensitivity_bound, sup_bound
from dkjax.theory.certificates import (
    gap_bound,
    held_out_certificate,
    kept_units_certificate,
    mean_bound,
    reconstruction_certificate,
)
from dkjax.theory.estimates import Estimates, plug_in_estimates
from dkjax.theory.power_laws import kernel_lam, polynomial_lam, power_law_dof, power_law_dof_bound
from dkjax.theory.problem import Problem
from dkjax.theory.quadrature import Quadrature, build_quadrature
from dkjax.theory.rates import (
    erm_rate,
    erm_rate_tail,
    finite_rate,
    general_rate,
    kernel_rate,
    polynomial_rate,
    rademacher_rate,
)
from dkjax.theory.sphere import doubling_teacher, sphere_kernel, sphere_teacher
from dkjax.theory.teachers import Teacher, decay_teacher, finite_teacher
from dkjax.theory.widths import Balance, balanced_lam, balanced_widths, lam_for_width, sufficient_width
