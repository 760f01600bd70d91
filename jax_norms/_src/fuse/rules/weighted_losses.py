"""What the rules for cross-entropy and distillation share: one call with a weight for each token.

The functions give NaN for a label that is out of range, and a gather does not. So they get labels
that are in range, and this module makes up the difference in the few rows that need it.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jax_norms._src.core.op import nan_where
from jax_norms._src.fuse.algebra.normal_form import tolerance
from jax_norms._src.fuse.algebra.polynomials import ONE, Atom, Monomial, Polynomial, monomial
from jax_norms._src.fuse.patterns.losses import atoms
from jax_norms._src.fuse.patterns.losses.loss import SoftmaxLoss, Sources
from jax_norms._src.fuse.rule import Context
from jax_norms._src.fuse.rules.first_column import with_first_column
from jax_norms._src.fuse.rules.loss_matches import LossValues
from jax_norms._src.fuse.rules.source_arrays import times_column
from jax_norms._src.output_layer.arguments import FoundKernel

_Kind = TypeVar("_Kind", bound=atoms.Statistic)


@dataclasses.dataclass(frozen=True)
class DroppedGradient:
    """How a loss changes in the rows where a gather passes no gradient, since a label is no class.

    Attributes:
      weight: The weight of the gathered value in the loss.
      logit_factor: The gathered value over the label's logit, as in `logsumexp(z) - z[label]`. It
        is None if the gathered value is the row's whole loss.
    """

    in_range: atoms.InRange
    weight: Polynomial
    logit_factor: float | None

    @property
    def is_nan(self) -> bool:
        """Whether the gather gives NaN in those rows. Otherwise it takes the nearest class."""
        return self.in_range.labels.out_of_range is atoms.OutOfRange.NAN


class Terms:
    """The coefficients of a loss's statistics, which a rule takes out one by one."""

    def __init__(self, coefficients: dict[Monomial, Polynomial], tolerance: float) -> None:
        self.remaining, self.tolerance = coefficients, tolerance

    def first(self, kind: type[_Kind]) -> _Kind | None:
        """Returns a statistic of this class that is a term on its own, or None."""
        alone = [atom for term in self.remaining for atom, _ in term if term == monomial(atom)]
        return next((atom for atom in sorted(alone, key=repr) if isinstance(atom, kind)), None)

    def take(self, *statistics: Atom) -> Polynomial:
        """Removes the coefficient of the product of these statistics, and returns it."""
        return self.remaining.pop(monomial(*statistics), Polynomial())

    def share(self, part: Polynomial, weight: Polynomial, limit: float = 1) -> float | None:
        """Returns `part / weight` if that is a number from 0 to `limit`, and otherwise None."""
        ratio = part.ratio(weight, self.tolerance)
        return ratio if ratio is not None and 0 <= ratio <= limit else None


def terms_of(loss: SoftmaxLoss) -> tuple[Terms, DroppedGradient | None] | None:
    """Splits what each token adds to the loss by its statistics, or returns None if it cannot."""
    if not (form := loss.weighted_form) or form.mentions(atoms.ProbabilitySum):
        return None
    kinds = atoms.Statistic, atoms.OutOfRangeChange
    terms = Terms(form.collect(lambda x: Polynomial.of(x).mentions(kinds)), tolerance(loss.logits))
    if not (changes := atoms.changes_in(form)):
        return terms, None
    (change, *others), weight = changes, terms.take(changes[0])
    if others:
        return None
    if (weight * (change.picked + Polynomial.of(change))).is_close(form, terms.tolerance):
        return terms, DroppedGradient(change.test, weight, None)
    for log_prob in (atom for atom in change.picked.atoms() if isinstance(atom, atoms.LogProb)):
        logit = Polynomial.of(log_prob) + Polynomial.of(atoms.LogSumExp(log_prob.view, log_prob.z))
        dropped = DroppedGradient(change.test, weight, change.picked.ratio(logit, terms.tolerance))
        if dropped.logit_factor and dropped.is_nan:
            return terms, dropped
    return None


def sources_for_sum(loss: SoftmaxLoss, context: Context) -> list[Sources]:
    """Returns the sources on which a function that gives only the sum can be called.

    Any other use of the statistics takes a second call, which must not repeat the products. And a
    `linear_*` function computes the kernel's gradient in its forward pass, which a loop would keep
    for every iteration.
    """
    may_take_layers = loss.token_sum and loss.token_sum.is_only_use and not context.scope.in_loop
    layers = loss.layers_for_sum
    return [layers, loss.stored] if layers and may_take_layers else [loss.stored]


def sum_weighted_loss(
    values: LossValues,
    function: Callable[..., jax.Array],
    keywords: dict[str, Any],
    weight: Polynomial,
    log_prob: atoms.LogProb | None = None,
    dropped: DroppedGradient | None = None,
) -> jax.Array:
    """Returns the sum over tokens of `weight` times the loss that `function(**keywords)` gives."""
    weights = values.weight_value(weight)
    if log_prob:
        keywords["labels"] = values.nearest_labels(log_prob.labels)

    def weighted_sum(**changed: Any) -> jax.Array:
        # Without weights, the function need not look for tokens to skip.
        if weight.terms.keys() == {ONE}:
            return function(**keywords | changed, denominator=1 / weight.terms[ONE])
        return function(**keywords | changed, weights=weights, reduction="sum")

    if not log_prob or not dropped:
        return weighted_sum()
    in_range, gathered = values.given_value(dropped.in_range), values.weight_value(dropped.weight)
    is_bad = ~in_range & (gathered != 0)
    difference = nan_where(is_bad, values.dtype)
    if not dropped.is_nan:
        # The second call gives those rows' values alone. It skips all other rows.
        arrays = {
            name: x for name, x in keywords.items() if isinstance(x, (jax.Array, FoundKernel))
        }
        return weighted_sum(mask=in_range) + weighted_sum(
            **jax.lax.stop_gradient(arrays), mask=~in_range
        )
    if dropped.logit_factor is None:
        total = weighted_sum(mask=in_range)
    else:
        # The kernel differentiates the logit of class 0 in those rows, and this cancels that.
        scale = log_prob.z.scale * values.sources[log_prob.z.node].gain * dropped.logit_factor
        difference -= scale * _first_logits(values, keywords, is_bad)
        total = weighted_sum(labels=jnp.where(in_range, keywords["labels"], 0))
    return total + jnp.sum(jnp.where(is_bad, gathered * difference, 0))


def _first_logits(values: LossValues, keywords: dict[str, Any], rows: jax.Array) -> jax.Array:
    """Returns the capped logit of class 0 in the given rows, and 0 in the others.

    The array that it comes from is replaced in `keywords` with one whose gradient takes its own in.
    """
    name = "kernel" if "kernel" in keywords else "logits"
    keywords[name], first = with_first_column(keywords[name], keywords.get("axis", -1))
    if name == "kernel":
        hidden = jnp.where(rows[..., None], keywords["hidden"], 0).astype(values.dtype)
        first = times_column(hidden, first) + (keywords["bias"][0] if "bias" in keywords else 0)
    first, cap = jnp.where(rows, first.astype(values.dtype), 0), keywords["softcap"]
    return cap * jnp.tanh(first / cap) if cap else first
