"""Random programs of layers, each with a chance of being slightly wrong, keep their meaning."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jprim
from tests.harness import ops_in
from tests.passes.recompose.programs import assert_same, evaluated, with_gradient

# All axes are one size, so that any mix-up of them still traces.
SHAPE = (4, 4, 4)


class Writer:
    """Writes one program. At each step it may stray from the textbook formula."""

    def __init__(self, seed, weights):
        self.rng, self.weights = np.random.default_rng(seed), weights
        self.leaked = []

    def strays(self):
        return self.rng.random() < 0.06

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def axes(self):
        return self.pick((2,), (2,), (1,), (0, 1), (1, 2))

    def number(self, value):
        return value * 1.1 if self.strays() else value

    def inner(self, x):
        """An intermediate value, which may be reused, rearranged or cut off from the gradient."""
        if not self.strays():
            return x
        self.leaked.append(x)
        if self.rng.random() < 0.3:
            return x
        self.leaked.pop()
        return self.pick(jnp.transpose, lax.stop_gradient, lambda x: x.T.reshape(x.shape))(x)

    def reduced(self, reduce, x, axes):
        axes = self.axes() if self.strays() else axes
        return self.inner(reduce(x, axes, keepdims=not self.strays()))

    def peak(self, x, axes):
        # XLA may compute x twice and round it two ways, which makes a maximum's gradient NaN.
        return lax.stop_gradient(self.reduced(jnp.max, x, axes))

    def parameter(self, axes):
        axes = self.axes() if self.strays() else axes
        index = tuple(slice(None) if axis in axes else slice(1) for axis in range(3))
        return self.inner(self.weights[index] * self.rng.uniform(0.5, 1))

    def gelu(self, x):
        cubic = self.inner(x + self.number(0.044715) * self.inner(x) ** 3)
        gate = self.inner(jnp.tanh(self.number(0.7978845608028654) * cubic))
        return x * (0.5 * (self.number(1.0) + gate))

    def silu(self, x):
        return self.inner(x) * self.inner(jax.nn.sigmoid(x))

    def softmax(self, x, axes=None):
        axes = axes or self.axes()
        exps = self.inner(jnp.exp(x - self.peak(x, axes)))
        return exps / self.reduced(jnp.sum, exps, axes)

    def log_softmax(self, x):
        axes = self.axes()
        shifted = self.inner(x - self.peak(x, axes))
        return shifted - jnp.log(self.reduced(jnp.sum, jnp.exp(shifted), axes))

    def norm(self, x):
        axes, groups = self.axes(), self.pick(None, None, 2)
        if groups:
            grouped = self.inner(x).reshape(4, 4, groups, -1)
            y = self.standardized(grouped, self.pick((1, 3), (1, 2))).reshape(SHAPE)
        else:
            y = self.standardized(x, axes)
        scaled = self.pick(axes, (2,), tuple({0, 1, 2} - set(axes)))
        return self.inner(y * self.parameter(scaled)) + self.parameter(scaled)

    def standardized(self, x, axes):
        reduced = self.reduced if x.ndim == 3 else lambda f, x, axes: f(x, axes, keepdims=True)
        centered = self.pick(x - reduced(jnp.mean, x, axes), x)
        variance = reduced(jnp.mean, jnp.square(self.inner(centered)), axes)
        return centered * lax.rsqrt(variance + 0.1)

    def dropout(self, x):
        shape = self.pick(SHAPE, (1, 4, 4), (4, 1, 4))
        mask = jax.random.bernoulli(jax.random.key(self.rng.integers(100)), 0.75, shape)
        return jnp.where(self.inner(mask), self.inner(x / self.number(0.75)), 0)

    def linear(self, x):
        subscripts = self.pick("abi,io->abo", "aib,oi->aob", "iab,io->oab")
        y = self.inner(
            jnp.einsum(subscripts, x, self.parameter((1, 2)).reshape(-1, 4)[:4] * jnp.ones((4, 4)))
        )
        return y + self.parameter((subscripts[-3:].index("o"),))

    def conv(self, x):
        layout = self.pick("NWC", "NCW", "WCN"), self.pick("WIO", "OIW"), self.pick("NWC", "NCW")
        y = lax.conv_general_dilated(x, self.weights / 4, (1,), "SAME", dimension_numbers=layout)
        return self.inner(y) + self.parameter((layout[2].index("C"),))

    def pool(self, x):
        window = self.pick((1, 2, 1), (1, 1, 2), (2, 1, 1))
        return self.inner(
            lax.reduce_window(x, 0.0, lax.add, window, (1, 1, 1), "SAME")
        ) / self.number(2)

    def attention(self, x):
        logits = self.inner(jnp.einsum("hqd,hkd->hqk", self.inner(x / 2), x * self.weights))
        mask = self.pick(jnp.tril(jnp.ones((4, 4), bool)), self.weights > 0)
        weights = self.softmax(jnp.where(self.inner(mask), logits, -3e38), (2,))
        weights = self.dropout(weights) if self.rng.random() < 0.4 else weights
        return jnp.einsum("hqk,hke->hqe", self.inner(weights), x)

    def program(self, x):
        layers = self.gelu, self.silu, self.softmax, self.log_softmax, self.norm, self.norm
        layers += self.dropout, self.linear, self.conv, self.pool, self.attention
        for _ in range(3):
            layer = self.pick(*layers)
            # A new function each time, or JAX would reuse an earlier trace.
            wrap = self.pick(lambda fn: fn, lambda fn: fn, self.jitted)
            # Bounded values keep a wrong axis from overflowing.
            x = jnp.sin(wrap(layer)(x) + self.pick(0, x))
        return x + sum(jnp.mean(value) for value in self.leaked)

    def jitted(self, layer):
        def with_leaks(x):
            outer, self.leaked = self.leaked, []
            y = layer(x)
            inner, self.leaked = self.leaked, outer
            return y, inner

        def call(x):
            y, leaked = jax.jit(with_leaks)(x)
            self.leaked += leaked
            return y

        return call


def random_program(seed):
    arrays = np.random.default_rng(seed).normal(size=(2, *SHAPE)).astype(np.float32)
    return lambda x, weights: Writer(seed, weights).program(x), tuple(arrays)


@pytest.mark.parametrize(
    "seed", [*range(5), *(pytest.param(seed, marks=pytest.mark.thorough) for seed in range(5, 40))]
)
def test_a_random_program_keeps_its_values_and_gradients(seed):
    fn, args = random_program(seed)
    versions = (
        with_gradient(fn),
        jprim.recompose(with_gradient(fn)),
        with_gradient(jprim.recompose(fn)),
    )
    plain, inside, outside = evaluated(lambda *xs: [version(*xs) for version in versions], *args)
    assert_same(inside, plain, 1e-4)
    assert_same(outside, plain, 1e-4)


@pytest.mark.thorough
def test_random_programs_have_every_kind_of_op_raised():
    ops = {
        op
        for fn, args in map(random_program, range(40))
        for op in ops_in(jprim.recompose(fn), *args)
    }
    assert ops >= {
        *("gelu", "silu", "softmax", "log_softmax", "layer_norm", "rms_norm", "batch_norm"),
        *("group_norm", "dropout", "linear", "conv1d", "avg_pool1d", "dot_product_attention"),
    }
