from functools import partial

import jax
import numpy as np

import jprim
from jprim.ops import random, running, solvers, sorting
from tests.kernels.kernel_properties.draws import Property


def along_an_axis(op, draw):
    """Positions are returned as floats, since only those are compared."""
    x, axis = draw.floats(*draw.shape(4, 300, 20, least=1)), draw.randrange(3)
    return (lambda x: op(x, axis).astype(float if "arg" in op.name else x.dtype)), x


def running_product(draw):
    x = draw.floats(*draw.shape(4, 30, 20, least=1), dtype=np.float32)
    return partial(jprim.cumprod, axis=2 * (x.shape[1] > 30) or 1), (1 + x / 2**14).astype(
        draw.dtype
    )


def top_k(draw):
    x = draw.floats(*draw.shape(4, 3000, least=1))
    return partial(lambda k, x: jprim.top_k(x, k)[0], draw.size(x.shape[1], 1)), x


def by_two_keys(draw):
    shape = draw.shape(4, 3000, least=1)
    arrays = draw.integers(shape, 0, 3), draw.floats(*shape), draw.floats(*shape)
    return (lambda a, b, c: sorting.sort_by_keys([a, b], [c], axis=1)[2]), *arrays


def bits(draw):
    options = {"shape": draw.shape(3, 300, least=1), "width": draw.choice([8, 16, 32])}
    keys = lambda words: jax.random.wrap_key_data(words)
    low_bytes = lambda words: (random.random_bits(keys(words), **options) & 255).astype(float)
    return low_bytes, draw.integers((2, 2), 0, 2**32, np.uint32)


def segments(draw):
    (count, length), axis = draw.shape(20, 300, least=1), draw.randrange(2)
    shape = (count, length) if axis else (length, count)
    arrays = draw.floats(count, 7), draw.integers(shape, -1, 8), draw.floats(*shape)

    def add(*arrays):
        one = lambda arrays: running.add_by_segment(*arrays, axis=axis)
        # Its kernel does not support vmap.
        return jax.custom_batching.sequential_vmap(one)(arrays)

    return add, *arrays


def small_matrices(solve, draw):
    """Each `solve` is one chain: two batched calls of LAPACK at once can deadlock XLA's threads."""
    (count,), size = draw.shape(40, least=1), draw.size(16, 1)
    a = draw.floats(-(-count // size**2), size, size) / (8 * size) + np.eye(size, dtype=np.float32)
    return solve, a, draw.floats(*a.shape[:-1], draw.size(16, 1))


def without_gradient(draw, *kernels, **options):
    return Property(draw, kernels, formula=lambda fn: fn, **options)


def solving(solve, *kernels):
    draw = partial(small_matrices, solve)
    return without_gradient(draw, *kernels, dtypes=("float32",), spoils=(2,))


PROPERTIES = {
    "sort": without_gradient(partial(along_an_axis, jprim.sort), "sort"),
    "argsort": without_gradient(partial(along_an_axis, jprim.argsort), "argsort"),
    "argmin": without_gradient(partial(along_an_axis, jprim.argmin), "arg_extreme"),
    "median": without_gradient(partial(along_an_axis, jprim.median), "select"),
    "cumsum": without_gradient(partial(along_an_axis, jprim.cumsum), "cumsum"),
    "cumprod": without_gradient(running_product, "cumprod", tolerance=2e-4),
    "top_k": without_gradient(top_k, "top_k"),
    "sort_by_keys": without_gradient(by_two_keys, "argsort", "reorder"),
    "random_bits": without_gradient(bits, "random_bits", dtypes=("float32",)),
    "add_by_segment": without_gradient(segments, "add_by_segment", dtypes=("float32",)),
    "small matrices, solved": solving(lambda a, b: jprim.solve(a[..., ::-1, :], b), "solve"),
    "small matrices, by LU": solving(lambda a, b: solvers.lu(a[..., ::-1, :])[0], "lu"),
    "small matrices, by Cholesky": solving(
        lambda a, b: jprim.solve_triangular(jprim.cholesky(a), b, lower=True),
        *("cholesky", "solve_triangular"),
    ),
}
