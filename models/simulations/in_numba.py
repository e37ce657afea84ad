"""The simulations of `by_hand` that take no gradient and draw no numbers, as Numba's loops."""

import numba
import numpy as np

compiled = numba.njit(fastmath={"contract", "reassoc"})
F = np.float32


@compiled
def heat(u: np.ndarray, steps: int = 200) -> np.ndarray:
    u, new = u.copy(), u.copy()
    for _ in range(steps):
        for i in range(1, len(u) - 1):
            above, row, below = u[i - 1, 1:], u[i], u[i + 1, 1:]
            out, middle, right = new[i, 1:], row[1:], row[2:]
            for j in range(len(row) - 2):
                around = above[j] + below[j] + row[j] + right[j]
                out[j] = middle[j] + F(0.2) * (around - F(4) * middle[j])
        u, new = new, u
    return u


@compiled
def _laplacian(u: np.ndarray, i: int, out: np.ndarray) -> None:
    above, row, below = u[i - 1], u[i], u[(i + 1) % len(u)]
    for j in range(len(row)):
        out[j] = above[j] + below[j] - F(4) * row[j]
    inner, right = out[1:], row[2:]
    for j in range(len(row) - 2):
        inner[j] += row[j] + right[j]
    out[0] += row[-1] + row[1]
    out[-1] += row[-2] + row[0]


@compiled
def gray_scott(u: np.ndarray, v: np.ndarray, steps: int = 100) -> tuple[np.ndarray, np.ndarray]:
    u, v, new_u, new_v = u.copy(), v.copy(), u.copy(), v.copy()
    for _ in range(steps):
        for i in range(len(u)):
            a, b, new_a, new_b = u[i], v[i], new_u[i], new_v[i]
            _laplacian(u, i, new_a)
            _laplacian(v, i, new_b)
            for j in range(len(a)):
                reaction = a[j] * b[j] * b[j]
                new_a[j] = a[j] + F(0.16) * new_a[j] - reaction + F(0.035) * (F(1) - a[j])
                new_b[j] = b[j] + F(0.08) * new_b[j] + reaction - F(0.1) * b[j]
        u, v, new_u, new_v = new_u, new_v, u, v
    return u, v


@compiled
def newton(matrix: np.ndarray, sides: np.ndarray) -> np.ndarray:
    n = len(matrix)
    x, roots, system = np.zeros(n, F), np.empty_like(sides), np.empty((n, n + 1), F)
    for step in range(len(sides)):
        for i in range(n):
            system[i, n] = F(0.1) * x[i] ** 3 - sides[step, i]
            for j in range(n):
                system[i, j] = matrix[i, j]
                system[i, n] += matrix[i, j] * x[j]
            system[i, i] += F(0.3) * x[i] ** 2
        _solve_in_place(system)
        for i in range(n):
            roots[step, i] = x[i] = x[i] - system[i, n]
    return roots


@compiled
def _solve_in_place(system: np.ndarray) -> None:
    """Leaves the solution in the last column."""
    n = len(system)
    for k in range(n):
        best = k
        for i in range(k + 1, n):
            best = i if abs(system[i, k]) > abs(system[best, k]) else best
        for j in range(k, n + 1):
            system[k, j], system[best, j] = system[best, j], system[k, j]
        for i in range(k + 1, n):
            factor = system[i, k] / system[k, k]
            for j in range(k + 1, n + 1):
                system[i, j] -= factor * system[k, j]
    for k in range(n - 1, -1, -1):
        for j in range(k + 1, n):
            system[k, n] -= system[k, j] * system[j, n]
        system[k, n] /= system[k, k]
