"""`fuse`: puts this package's functions into a program that knows nothing of them."""

import contextlib
import functools
import gc
import warnings
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from jax_norms._src.core.arguments import Arguments
from jax_norms._src.core.kernel import Implementation
from jax_norms._src.fuse.match import Place
from jax_norms._src.fuse.rewrite import Rewriter

_Parameters = ParamSpec("_Parameters")
_Results = TypeVar("_Results")

_DIFFERENTIATED = (
    "fuse was given code that is already differentiated, and left that alone. Put it inside: "
    "jax.grad(jax_norms.fuse(loss))."
)
_NOTHING = (
    "fuse found no norm and no loss to replace. Give it the function that runs the model and "
    "computes the loss. jax_norms.explain shows anything that came close, and why it was left."
)


def fuse(
    fn: Callable[_Parameters, _Results], *, implementation: Implementation = None
) -> Callable[_Parameters, _Results]:
    """Returns `fn` with its norms and losses replaced by this package's, however they were written.

    `jax.jit(jax.value_and_grad(fuse(loss)))` is the place for it: inside `grad`, and inside `jit`,
    since it traces `fn` at every call. Values and gradients differ from those of `fn` by rounding.
    If it finds nothing, or code that is already differentiated, it warns once. Forward-mode
    differentiation needs `implementation="xla"`.

    Args:
      fn: A function that `jit` could trace. Arguments that are not arrays reach it as they are.
      implementation: By default, only what makes a step faster on a GPU is replaced. `"cuda"` and
        `"xla"` replace every match, and are passed on.
    """
    check = Arguments("fuse")
    if not callable(fn):
        raise check.wrong_type("fn", "be callable", type(fn).__name__)
    implementation, warned = check.implementation(implementation), set()

    # Without `updated=()`, the fields of a module that is called would be copied.
    @functools.wraps(fn, updated=())
    def fused(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Results:
        inputs, with_inputs = _leaves_in((args, kwargs), _is_array)
        with_outputs: list[Callable[[list[Any]], Any]] = []

        def of_arrays(*inputs: jax.Array) -> list[jax.Array]:
            args, kwargs = with_inputs(list(inputs))
            outputs, put_back = _leaves_in(fn(*args, **kwargs), lambda x: isinstance(x, jax.Array))
            with_outputs.append(put_back)
            return outputs

        jaxpr = jax.make_jaxpr(of_arrays)(*inputs)
        with _without_garbage_collection():
            outputs, warning = _rewritten(jaxpr, inputs, implementation)
        if warning and warning not in warned:
            warned.add(warning)
            warnings.warn(warning, RuntimeWarning, stacklevel=2)
        return with_outputs[0]([x if isinstance(x, jax.Array) else jnp.asarray(x) for x in outputs])

    return fused


def _rewritten(
    jaxpr: Any, inputs: list[jax.Array], implementation: Implementation
) -> tuple[list[Any], str | None]:
    """Its results, and what to warn of."""
    rewriter = Rewriter(implementation)
    rewrite = rewriter.of(jaxpr, Place())
    warning = _DIFFERENTIATED if rewriter.differentiated else None if rewriter.found else _NOTHING
    return (rewrite if rewrite.changes else jaxpr_as_fun(jaxpr))(*inputs), warning


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """The graph's many objects would set off passes over the whole heap, and all still live."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) or (
        isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "OSU"
    )


def _leaves_in(
    tree: Any, wanted: Callable[[Any], bool]
) -> tuple[list[jax.Array], Callable[[list[Any]], Any]]:
    """Those that are wanted, and a function that gives the tree with others in their places."""
    leaves, structure = jax.tree.flatten(tree)
    places = [i for i, leaf in enumerate(leaves) if wanted(leaf)]

    def with_arrays(arrays: list[Any]) -> Any:
        new = dict(zip(places, arrays, strict=True))
        return jax.tree.unflatten(structure, [new.get(i, leaf) for i, leaf in enumerate(leaves)])

    return [leaves[i] for i in places], with_arrays
