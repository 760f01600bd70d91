"""Seeded norms and losses in mixed dtypes, the code around them, and hard inputs for them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from checks import normal
from flax import nnx
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from spellings import Writer, log_softmax
from true_rules import add_rules

# These are smooth, since rounding to 16 bits often moves a value across a kink.
MUTATIONS = [lax.stop_gradient, lambda v: v * 1.25]


class LenientWriter(Writer):
    """Writes the same program, in which a product with an exact 0 is 0."""

    def times(self, a, b):
        return super().times(jnp.where(b == 0, 0, a), jnp.where(a == 0, 0, b))


def _is_narrow(w):
    return any(dtype != "float32" for dtype in w.dtypes)


def _perhaps_widened(w, array, a):
    return w.pick(lambda: array, *[lambda: array.astype(a["weights"].dtype)] * 2)()


def _rotated(w, y, a):
    half = y.shape[-1] // 2
    cos, sin = jnp.cos(a["angle"]), jnp.sin(a["angle"])
    first, second = y[..., :half], y[..., half:]
    join = w.pick(
        *[lambda *halves: jnp.concatenate(halves, -1)] * 2,
        *[lambda *halves: jnp.stack(halves, -2).reshape(*halves[0].shape[:-1], -1)] * 2,
        lambda *halves: jnp.stack(halves, -1).reshape(*halves[0].shape[:-1], -1),
    )
    if w.pick("rotate_half", "by halves") == "rotate_half":
        cos, sin = w.pick(
            lambda: (cos, sin), lambda: [join(*[t[:, :half]] * 2) for t in (cos, sin)]
        )()
        return y * cos + join(-second, first) * sin
    cos, sin = cos[:, :half], sin[:, :half]
    return join(first * cos - second * sin, second * cos + first * sin)


def _scaled_sum(w, a):
    wide = _perhaps_widened(w, a["x"], a)
    update = w.times(wide * lax.rsqrt(w.mean(w.square(wide), (2,)) + 1e-2), a["scale"])
    total = w.either(lambda: a["other"] + update, lambda: a["other"] + update.astype(a["x"].dtype))
    return w.times(total, w.pick(-0.75, a["scale"][0], a["scale"]))


def _one_of_two_products(w, a):
    """Returns queries, and makes their sibling product one of the program's results."""
    kernels = (a[name].astype(a["x"].dtype) for name in ("kernel", "teacher"))
    queries, keys = (jnp.matmul(a["x"], kernel, precision="default") for kernel in kernels)
    w.leaks.append(keys)
    return w.either(lambda: queries)


def _convolved(a):
    kernel = jnp.stack([a["kernel"], a["teacher"]]).astype(a["x"].dtype)
    layout = "NWC", "WIO", "NWC"
    return lax.conv_general_dilated(a["x"], kernel, (1,), "SAME", dimension_numbers=layout)


def _across_examples(w, x):
    """Returns the deviations from the mean and the variance, as a `vmap` over a name finds them."""

    # The writer's own spellings stay outside the `vmap`, since it may let a value of theirs leak.
    def in_two_passes(example):
        centred = example - lax.pmean(example.mean(0), "example")
        return centred, lax.pmean(jnp.square(centred).mean(0), "example")

    def stacked(example):
        both = lax.pmean(jnp.stack([example.mean(0), jnp.square(example).mean(0)]), "example")
        return example - both[0], jnp.maximum(both[1] - both[0] ** 2, 0)

    moments = in_two_passes if _is_narrow(w) else w.pick(in_two_passes, stacked)
    centred, variance = jax.vmap(moments, out_axes=(0, None), axis_name="example")(x)
    return w.either(lambda: centred), w.either(lambda: variance[None, None])


def norm(w, a):
    axes, op = w.pick(*[((2,), "layer"), ((2,), "rms")] * 3, ((0, 1), "batch"), ((1,), "layer"))
    x = total = w.either(
        lambda: a["x"],
        lambda: a["x"] @ a["kernel"],
        lambda: a["other"] + a["x"],
        lambda: a["other"] + _perhaps_widened(w, a["x"], a),
        lambda: a["other"] + a["x"] * w.pick(2, a["scale"]),
        lambda: w.times(a["x"], jax.nn.silu(a["other"])),
        lambda: checkpoint_name(a["other"] + a["x"], "total"),
        lambda: _scaled_sum(w, a),
        lambda: _one_of_two_products(w, a),
        lambda: _convolved(a) + a["bias"],
    )
    x = _perhaps_widened(w, x, a)
    centred = x if op == "rms" else w.either(lambda: x - w.mean(x, axes))
    variance = w.mean(w.square(centred), axes)
    # In 16 bits this difference often cancels to below 0, where the maximum has a kink.
    if op != "rms" and not _is_narrow(w) and w.pick(True, False):
        variance = jnp.maximum(w.mean(w.square(x), axes) - w.square(w.mean(x, axes)), 0)
    if op == "batch" and w.pick(True, False):
        centred, variance = _across_examples(w, x)
    under = w.plus(variance, w.pick(1e-2, 1e-4))
    y = w.either(lambda: w.times(centred, lax.rsqrt(under)), lambda: centred / jnp.sqrt(under))
    y = w.either(lambda: y, lambda: y.astype(a["x"].dtype))
    y = w.either(lambda: w.times(y, a["scale"]), lambda: w.times(y, 1 + a["scale"]), lambda: y)
    y = w.either(lambda: y, lambda: w.plus(y, a["bias"]))
    y = w.either(lambda: y, lambda: y.astype(a["x"].dtype))
    y = w.either(
        lambda: y,
        lambda: w.pick(jax.nn.silu, jax.nn.silu if _is_narrow(w) else jax.nn.relu)(y),
        lambda: w.times(y, jax.nn.silu(a["other"])),
        lambda: w.plus(y, a["other"]),
        lambda: y @ a["kernel"],
        *[lambda: _rotated(w, y, a)] * 2,
    )
    return y, w.pick(lambda: (), lambda: total, lambda: lax.stop_gradient(variance))()


def _with_update(w, z, x, a, precision):
    """Returns the logits plus a scaled product of rank 2."""
    down, up = a["teacher"][:, :2], a["teacher"][:2]
    down, up = w.pick(
        *[lambda: (down.astype(x.dtype), up.astype(x.dtype))] * 3, lambda: (down, up)
    )()
    update = w.either(lambda: jnp.matmul(x @ down, up, precision=precision))
    update = _perhaps_widened(w, update, a)
    scale = w.pick(lambda: 1, lambda: 2, lambda: -0.375, lambda: a["weights"][1, 1].astype(x.dtype))
    return w.plus(z, update * scale())


def _logits(w, x, kernel, a):
    precision = w.pick(None, None, "highest", (lax.Precision.HIGHEST,) * 2)
    wide = a["weights"].dtype
    # A factor on a 16-bit product needs hidden states that the program itself has rounded.
    x = w.pick(lambda: x, lambda: (x.astype(wide) * a["weights"][..., None]).astype(x.dtype))()
    z = w.either(
        lambda: jnp.matmul(x, kernel, precision=precision),
        lambda: jnp.matmul(x, kernel.astype(x.dtype), precision=precision),
        lambda: jnp.einsum("btd,vd->btv", x, kernel.astype(x.dtype), precision=precision),
        lambda: jnp.matmul(x, kernel.astype(x.dtype), preferred_element_type=wide),
        lambda: jnp.matmul(x.astype(wide), kernel.astype(wide), precision=precision),
        lambda: x.astype(wide) @ kernel.astype(x.dtype).astype(wide).T,
        *[lambda: x] * 2,
    )
    z = _perhaps_widened(w, z, a)
    z = w.either(lambda: z, lambda: z + a["bias"])
    z = w.pick(*[lambda: z] * 2, lambda: _with_update(w, z, x, a, precision))()
    return _perhaps_widened(w, z, a)


def _picked(w, array, labels):
    batch, time, classes = array.shape
    take = functools.partial(jnp.take_along_axis, array, axis=-1)
    return w.either(
        *[lambda: take(labels[..., None])[..., 0]] * 2,
        lambda: take(labels[..., None], mode="clip")[..., 0],
        lambda: take(jnp.maximum(labels, 0)[..., None])[..., 0],
        lambda: array[jnp.arange(batch)[:, None], jnp.arange(time), labels],
        lambda: jax.vmap(jax.vmap(lambda row, label: row[label]))(array, labels),
        lambda: w.times(array, jax.nn.one_hot(labels, classes, dtype=array.dtype)).sum(-1),
    )


def _loss_on_axis_1(w, z, a):
    labels, (batch, classes, time) = a["labels"], z.shape

    def picked(array):
        one_hot = jax.nn.one_hot(labels, classes, dtype=array.dtype, axis=1)
        return w.either(
            lambda: jnp.take_along_axis(array, labels[:, None], 1)[:, 0],
            lambda: array[jnp.arange(batch)[:, None], labels, jnp.arange(time)],
            lambda: w.times(array, one_hot).sum(1),
        )

    log_p = w.either(
        lambda: jax.nn.log_softmax(z, 1), lambda: z - jax.nn.logsumexp(z, 1, keepdims=True)
    )
    losses = w.either(
        lambda: -picked(log_p),
        lambda: jax.nn.logsumexp(z, 1) - picked(z),
        lambda: -w.plus(0.75 * picked(log_p), 0.25 * log_p.mean(1)),
    )
    total = w.either(
        losses.mean,
        lambda: jnp.where(a["mask"], losses, 0).sum(),
        lambda: w.times(losses, a["mask"] * a["weights"]).sum(),
        lambda: losses,
    )
    return total, w.pick(lambda: (), lambda: (), lambda: z, lambda: jax.nn.logsumexp(z, 1))()


def loss(w, a):
    labels, weights = a["labels"], a["weights"]
    z = _logits(w, a["x"], a["kernel"], a)
    change = w.pick("none", "none", "temperature", "softcap")
    z = z / 1.5 if change == "temperature" else 3 * jnp.tanh(z / 3) if change == "softcap" else z
    guards = (
        lambda: jnp.where(jnp.isnan(z), -2.0, jnp.clip(z, -1e4, 1e4)),
        lambda: jnp.where(jnp.arange(z.shape[-1]) < z.shape[-1] - 1, z, w.pick(-1e4, -np.inf)),
    )
    last_step = w.pick(
        *[lambda: z] * 6,
        *guards,
        lambda: jnp.where(a["mask"][..., None], z, 0),
        lambda: z / weights[0, 0].astype(z.dtype),
        lambda: z * weights[..., None],
    )
    z = last_step()
    if last_step not in guards and w.pick(*[False] * 5, True):
        return _loss_on_axis_1(w, z.swapaxes(1, 2), a)
    # The other spellings overflow or underflow at a guard's limit, even in float64.
    log_p = jax.nn.log_softmax(z) if last_step in guards else log_softmax(w, z)

    def shifted():
        return jnp.pad(_picked(w, log_p[:, :-1], labels[:, 1:]), [(0, 0), (1, 0)])

    def class_weighted():
        return w.times(log_p, jax.nn.one_hot(labels, z.shape[-1], dtype=z.dtype) * a["scale"])

    def picked():
        return w.either(
            *[lambda: _picked(w, log_p, labels)] * 2,
            lambda: _picked(w, z, labels) - jax.nn.logsumexp(z, -1),
        )

    def divergence():
        teacher = w.pick(lambda: _logits(w, a["other"], a["teacher"], a), lambda: a["other"])()
        log_q = jax.nn.log_softmax(w.either(lambda: teacher, lambda: lax.stop_gradient(teacher)))
        first, second = w.pick(*[lambda: (log_q, log_p)] * 2, lambda: (log_p, log_q))()
        return w.times(jnp.exp(first), first - second).sum(-1)

    def entropy():
        return -w.times(jnp.exp(log_p), log_p).sum(-1)

    losses = w.either(
        *[lambda: -picked()] * 4,
        lambda: -w.plus(0.75 * picked(), 0.25 * log_p.mean(-1)),
        lambda: 0.125 * w.square(jax.nn.logsumexp(z, -1)) - picked(),
        lambda: w.times(jnp.exp(picked()), weights) - 0.5 * entropy(),
        lambda: -w.times(jax.nn.softmax(a["other"]), log_p).sum(-1),
        lambda: -shifted(),
        lambda: -class_weighted().sum(-1),
        divergence,
        lambda: 0.5 * divergence() - 0.5 * picked(),
    )
    mask = w.pick(lambda: a["mask"], lambda: a["mask"] & (labels >= 0))()
    factor = w.pick(lambda: mask, lambda: mask.astype(weights.dtype), lambda: mask * weights)()
    losses = w.either(
        lambda: losses,
        *[lambda: w.times(losses, factor)] * 2,
        lambda: jnp.where(mask, losses, 0),
    )
    count = factor.sum().astype(weights.dtype)
    total = w.either(
        lambda: losses.mean(),
        lambda: losses.sum() / count,
        lambda: 8 * losses.sum() / jnp.maximum(count, np.finfo(np.float32).tiny),
        lambda: (losses.sum(1) / jnp.maximum(mask.sum(1), 1).astype(losses.dtype)).mean(),
        lambda: losses[:, 1:].sum(),
        lambda: losses,
        lambda: jax.nn.log_sigmoid(jnp.diff(losses.sum(1)) / 4).mean(),
        lambda: jnp.square(w.times((losses - weights)[:, 1:], factor[:, :-1]).mean(1)).sum(),
    )
    # Rounding and a saturated softcap make ties, which may go either way.
    has_ties = _is_narrow(w) or change == "softcap"
    beside = w.pick(
        *[lambda: ()] * 3,
        lambda: lax.stop_gradient(losses),
        lambda: () if has_ties else z.argmax(-1).astype(np.int32),
        lambda: () if has_ties else (lax.stop_gradient(z).argmax(-1) == labels) & mask,
        lambda: z,
        lambda: _picked(w, z, labels),
        lambda: jax.nn.logsumexp(z, -1),
        lambda: jax.nn.logsumexp(lax.stop_gradient(z), -1),
        lambda: lax.stop_gradient(entropy()),
        lambda: w.times(entropy(), a["mask"][::-1]).sum(1),
    )
    return total, beside()


# The code around a block. Each function takes the block, `fuse` or a stand-in, and the inputs.


def alone(block, fuse, a):
    return fuse(block)(a)


def _with_equal_halves(a):
    half = a["angle"][:, : a["angle"].shape[-1] // 2]
    return a | {"x": a["other"], "other": a["x"], "angle": jnp.concatenate([half, half], -1)}


def _scanned(block):
    return lambda a: lax.map(lambda x: block(a | {"x": x}), a["x"][None])


def _in_a_branch(block):
    return lambda a: lax.cond(a["labels"][0, 0] != 77, block, lambda a: block(a), a)


def called_twice(wrap, order):
    def around(block, fuse, a):
        shared = wrap(block)
        return fuse(lambda a: [shared(one) for one in (a, _with_equal_halves(a))[::order]])(a)

    return around


def in_a_loop(wrap):
    def around(block, fuse, a):
        def function(a):
            steps = {name: jnp.stack([a[name], a[name][::-1]]) for name in ("x", "labels", "mask")}
            return lax.map(wrap(lambda step: block(a | step)), steps)

        return fuse(function)(a)

    return around


def through_references(block, fuse, a):
    def function(a):
        result, beside = block(a)
        kept, steps = jax.new_ref(jnp.zeros_like(result)), jax.new_ref(jnp.int32(0))
        kept[...] += result
        steps[...] += 1
        return kept[...].sum() + result.sum(), steps[...], beside

    return fuse(function)(a)


def into_an_outer_reference(block, fuse, a):
    total = jax.new_ref(jnp.ones((), a["weights"].dtype))

    def function(a):
        before = total[...]
        total[...] += lax.stop_gradient((results := block(a))[0]).mean()
        return before, results, total[...]

    return fuse(function)(a), total[...]


def with_a_callback(block, fuse, a):
    def function(a):
        results = block(a)
        jax.debug.callback(lambda _: None, results[0], ordered=True)
        return results

    return fuse(function)(a)


class _State(nnx.Module):
    def __init__(self, dtype):
        self.rngs, self.average = nnx.Rngs(0), nnx.BatchStat(jnp.zeros((), dtype))


def with_state(block, fuse, a):
    def function(state, a):
        kept = jax.random.bits(state.rngs(), a["mask"].shape, np.uint32) % 4 > 0
        results = block(a | {"mask": a["mask"] & kept})
        state.average[...] += lax.stop_gradient(results[0]).mean()
        return results

    state = _State(a["weights"].dtype)
    return fuse(function)(state, a), state.average[...], state.rngs.default.count[...]


def masked_outside(block, fuse, a):
    """The second example is padding, which only the caller of the fused function knows."""
    examples = {"x": jnp.stack([a["x"], a["other"]])}
    examples["labels"] = jnp.stack([a["labels"], jnp.full_like(a["labels"], -1)])
    results, _ = jax.vmap(lambda example: fuse(block)(a | example))(examples)
    return jnp.where(np.array([True, False]), results.reshape(2, -1).sum(1), 0).sum()


def draw(write, seed, shape, dtypes=None):
    """Returns a seeded program, its inputs' dtypes, and the list of its choices.

    The program is a function of `fuse` or a stand-in, a class of writer, and the inputs.
    """
    setting = Writer(f"{write.__name__} {seed}")
    narrow = setting.pick("float32", "bfloat16", "bfloat16", "float16")
    names = ("x", "other"), ("kernel", "teacher"), ("scale", "bias")
    dtypes = dtypes or [narrow, *(setting.pick(narrow, "float32") for _ in names[1:])]
    types = {name: dtype for group, dtype in zip(names, dtypes, strict=True) for name in group}
    types["other"] = setting.pick(*[types["x"]] * 3, "float32")
    types["labels"] = setting.pick("int32", "int32", "int8" if shape[-1] < 127 else "int16")
    mutant = setting.pick(0, 0, 0, 1)
    around = setting.pick(
        *[alone] * 5,
        *[called_twice] * 3,
        *[in_a_loop] * 3,
        through_references,
        into_an_outer_reference,
        with_a_callback,
        with_state,
        masked_outside,
    )
    if around is called_twice:
        inner = setting.pick(jax.checkpoint, jax.checkpoint, _scanned, _in_a_branch, lambda f: f)
        around = called_twice(lambda block: jax.jit(inner(block)), setting.pick(1, -1))
    elif around is in_a_loop:
        around = in_a_loop(setting.pick(jax.checkpoint, *[lambda f: f] * 2))
    choices = list(setting.choices)

    def program(fuse, writer, inputs):
        def block(a):
            w = writer(seed, mutant, MUTATIONS)
            w.dtypes = dtypes
            if seed % 4 == 1:
                add_rules(w, seed)
            result, beside = write(w, a)
            choices[len(setting.choices) :] = w.choices
            return result, (beside, w.leaks)

        return around(block, fuse, inputs)

    return program, types, choices


def _set(name, index, value):
    def change(a):
        a[name][index] = value

    return change


def _add(name, index, value):
    def change(a):
        a[name][index] += value

    return change


def _under_the_mask(**junk):
    def change(a):
        for name, value in junk.items():
            a[name][~a["mask"]] = value

    return change


def _labels_past_the_end(a):
    a["labels"][0, 1] = a["x"].shape[-1]


def _labels_before_the_start(a):
    a["labels"][0, 1] = -a["x"].shape[-1] - 1


def _a_huge_token(a):
    a["x"][0, 1] *= 1e30


# Token (0, 1) is always selected, token (1, 2) never is, and no label is 2.
INPUTS = {
    "ordinary": [],
    "a label of -1": [_set("labels", (0, 1), -1)],
    "a label past the end": [_labels_past_the_end],
    "a label before the start": [_labels_before_the_start],
    "labels of -100 under the mask": [_under_the_mask(labels=-100)],
    "labels of 127 under the mask": [_under_the_mask(labels=127)],
    "NaN under the mask": [_under_the_mask(x=np.nan, labels=-1)],
    "infinity under the mask": [_under_the_mask(x=np.inf, other=-np.inf)],
    "nothing selected": [_set("mask", ..., False)],
    "only padding": [_set("mask", ..., False), _set("labels", ..., -100)],
    "a weight of 0": [_set("weights", (0, 1), 0), _labels_past_the_end],
    "a token of zeros": [_set("x", (0, 1), 0), _set("other", (0, 1), 0)],
    "a bias near -17": [_add("bias", ..., -17)],
    "a bias of -inf": [_set("bias", 2, -np.inf)],
    "an entry of NaN": [_set("x", (0, 1, 2), np.nan)],
    "an entry of inf": [_set("x", (0, 1, 2), np.inf)],
    "an entry of -inf": [_set("x", (0, 1, 2), -np.inf)],
}
HUGE_INPUTS = {
    "a bias near 1000": [_add("bias", ..., 1000)],
    "a bias of -1e9": [_set("bias", 2, -1e9)],
    "entries near 1000": [_add("x", ..., 1000)],
    "an entry of 1e6": [_set("x", (0, 1, 2), 1e6)],
    "a token times 1e30": [_a_huge_token],
}


def inputs(seed, shape, types, changes, sample):
    """Returns a program's inputs. Those of another `sample` are close to these."""
    *tokens, width = shape
    shapes = dict.fromkeys(("x", "other"), shape) | dict.fromkeys(("scale", "bias"), (width,))
    shapes |= dict.fromkeys(("kernel", "teacher"), (width, width))
    shapes |= {"weights": tuple(tokens), "angle": (tokens[1], width)}
    a = {
        name: _normal(size, 100 * seed + i) + 0.03 * _normal(size, 100 * sample + 50 + i)
        for i, (name, size) in enumerate(shapes.items())
    }
    a["kernel"], a["teacher"] = a["kernel"] / width**0.5, a["teacher"] / width**0.5
    a["weights"] = 0.25 + abs(a["weights"])
    random = np.random.default_rng(seed)
    a["labels"], a["mask"] = random.integers(0, width, tokens), random.random(tokens) < 0.7
    a["labels"][a["labels"] == 2] = 3
    a["mask"][0, 1], a["mask"][1, 2] = True, False
    for change in changes:
        change(a)
    types = {"mask": "bool", "weights": "float32", "angle": "float32"} | types
    return {name: _rounded(array, jnp.dtype(types[name])) for name, array in a.items()}


@functools.lru_cache(128)
def _small_normal(shape, seed):
    return normal(shape, np.float64, seed)


def _normal(shape, seed):
    return _small_normal(shape, seed) if np.prod(shape) < 2**16 else normal(shape, np.float64, seed)


def _rounded(array, dtype):
    """Keeps finite entries finite."""
    if dtype == np.float16:
        array = np.where(np.isinf(array), array, np.clip(array, -6e4, 6e4))
    return array.astype(dtype)
