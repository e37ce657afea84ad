"""Linear systems, factors and determinants: JAX's functions, and the primitives under them."""

import jax
import jax.numpy as jnp
from jax import Array

from jprim.graph import Node
from jprim.ops import solvers
from jprim.passes.derivatives import Function
from jprim.passes.raising.singles import is_call_of, raises


def _has_real_squares(node: Node) -> bool:
    a = node.inputs[0]
    is_square = len(a.shape) > 1 and a.shape[-1] == a.shape[-2]
    return is_square and all(x.dtype in ("float32", "float64") for x in node.inputs)


@raises("solve", "inv", "det", "slogdet")
def function(node: Node) -> Function | None:
    name = node.params["name"]
    if not (
        node.inputs and _has_real_squares(node) and is_call_of(node, getattr(jnp.linalg, name))
    ):
        return None
    return lambda *arrays: jax.tree.leaves(getattr(solvers, name)(*arrays))


@raises("lu")
def lu(node: Node) -> Function | None:
    return solvers.lu if _has_real_squares(node) else None


@raises("cholesky")
def cholesky(node: Node) -> Function | None:
    # JAX clears the upper triangle of the primitive's result, which is not defined.
    is_cleared = all(user.kind == "select_n" for user in node.outputs[0].live_users)
    if not (_has_real_squares(node) and is_cleared):
        return None
    return lambda a: [solvers.cholesky(a, symmetrize_input=False)]


@raises("triangular_solve")
def triangular_solve(node: Node) -> Function | None:
    params = node.params

    def solve(a: Array, b: Array) -> list[Array]:
        # x @ a == b is a.T @ x.T == b.T.
        is_turned = not params["left_side"]
        trans = int(params["transpose_a"] != is_turned)
        b = b.mT if is_turned else b
        x = solvers.solve_triangular(a, b, trans, params["lower"], params["unit_diagonal"])
        return [x.mT if is_turned else x]

    return solve if _has_real_squares(node) else None
