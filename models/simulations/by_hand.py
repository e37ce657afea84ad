"""Simulations in plain JAX."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from models.simulations import Simulation


def normal(seed: int, *shape: int, scale: float = 1.0) -> np.ndarray:
    return np.float32(scale * np.random.default_rng(seed).normal(size=shape))


def mlp_weights(*sizes: int) -> list[tuple[np.ndarray, np.ndarray]]:
    pairs = enumerate(itertools.pairwise(sizes))
    return [(normal(i, m, n, scale=m**-0.5), normal(9 + i, n, scale=0.1)) for i, (m, n) in pairs]


def mlp(weights: list[tuple[Array, Array]], x: Array) -> Array:
    for kernel, bias in weights[:-1]:
        x = jnp.tanh(x @ kernel + bias)
    return x @ weights[-1][0] + weights[-1][1]


def rk4(slope: Callable[[Array], Array], x: Array, dt: float) -> Array:
    a = slope(x)
    b = slope(x + dt / 2 * a)
    c = slope(x + dt / 2 * b)
    d = slope(x + dt * c)
    return x + dt / 6 * (a + 2 * b + 2 * c + d)


def lorenz96(steps: int = 1000) -> Simulation:
    """The gradient of RK4 on 36 variables."""

    def energy(x: Array, forcing: Array) -> Array:
        def slope(x: Array) -> Array:
            return (jnp.roll(x, -1) - jnp.roll(x, 2)) * jnp.roll(x, 1) - x + forcing

        x = lax.fori_loop(0, steps, lambda _, x: rk4(slope, x, 1e-3), x)
        return jnp.mean(x**2)

    return jax.grad(energy, (0, 1)), (normal(0, 36), np.float32(8))


def neurons(steps: int = 1000) -> Simulation:
    """The gradient through a ring of 12 FitzHugh-Nagumo neurons, whose 24 states are scalars."""

    def mean_voltage(coupling: Array, state: list[tuple[Array, Array]]) -> Array:
        def step(state: Any, current: Array) -> Any:
            new = []
            for (v, w), (before, _) in zip(state, [state[-1], *state], strict=False):
                dv = v - v**3 / 3 - w + current + coupling * jnp.tanh(before - v)
                new.append((v + 0.02 * dv, w + 0.0016 * (v + 0.7 - 0.8 * w)))
            return new, new[0][0]

        return lax.scan(step, state, jnp.linspace(0, 1, steps))[1].mean()

    return jax.grad(mean_voltage), (np.float32(0.3), [tuple(x) for x in normal(0, 12, 2)])


def neural_ode(steps: int = 200) -> Simulation:
    """The gradient of RK4 through a network of width 16."""

    def loss(weights: Any, x: Array, targets: Array) -> Array:
        def step(x: Array, _: None) -> tuple[Array, Array]:
            x = rk4(lambda x: mlp(weights, x), x, 0.01)
            return x, x

        return jnp.mean((lax.scan(step, x, length=steps)[1] - targets) ** 2)

    return jax.grad(loss), (mlp_weights(2, 16, 16, 2), normal(0, 2), normal(1, steps, 2))


def metropolis(steps: int = 2000) -> Simulation:
    """A random walk over the five coefficients of a logistic regression on 40 cases."""

    def sample(key: Array, features: Array, signs: Array) -> Array:
        def log_density(x: Array) -> Array:
            return jax.nn.log_sigmoid(signs * (features @ x)).sum() - x @ x / 2

        def step(state: Any, key: Array) -> Any:
            move, toss = jax.random.split(key)
            x = state[0] + 0.3 * jax.random.normal(move, (5,))
            proposal = x, log_density(x)
            accepts = jnp.log(jax.random.uniform(toss)) < proposal[1] - state[1]
            state = jax.tree.map(lambda *pair: jnp.where(accepts, *pair), proposal, state)
            return state, state[0]

        first = jnp.zeros(5)
        return lax.scan(step, (first, log_density(first)), jax.random.split(key, steps))[1]

    return sample, (jax.random.key(0), normal(0, 40, 5), np.sign(normal(1, 40)))


def q_learning(steps: int = 2000) -> Simulation:
    """Tabular Q-learning along a corridor, which updates one element in each step."""

    def learn(key: Array, table: Array) -> Array:
        def step(state: Any, key: Array) -> Any:
            table, place = state
            explores, guess = jax.random.uniform(key, (2,))
            action = jnp.where(explores < 0.3, jnp.int32(guess * 3), table[place].argmax())
            new = jnp.clip(place + action - 1, 0, 19)
            target = (new == 19) + 0.9 * table[new].max()
            table = table.at[place, action].add(0.1 * (target - table[place, action]))
            return (table, new % 19), None

        return lax.scan(step, (table, jnp.int32(10)), jax.random.split(key, steps))[0][0]

    return learn, (jax.random.key(0), normal(0, 20, 3, scale=0.01))


def cartpole(games: int | None = None, steps: int = 500) -> Simulation:
    """A rollout with a policy of two hidden layers of 64. `games` are played side by side."""

    def rollout(weights: Any, key: Array) -> Array:
        def step(state: Array, key: Array) -> tuple[Array, Array]:
            choose, restart = jax.random.split(key)
            force = 20.0 * jax.random.categorical(choose, mlp(weights, state)) - 10
            x, speed, angle, spin = state
            sin, cos = jnp.sin(angle), jnp.cos(angle)
            push = (force + 0.05 * spin**2 * sin) / 1.1
            turn = (9.8 * sin - cos * push) / (0.5 * (4 / 3 - cos**2 / 11))
            state += 0.02 * jnp.array([speed, push - turn * cos / 22, spin, turn])
            has_fallen = (abs(x) > 2.4) | (abs(angle) > 0.21)
            fresh = jax.random.uniform(restart, (4,), minval=-0.05, maxval=0.05)
            return jnp.where(has_fallen, fresh, state), 1.0 - has_fallen

        return lax.scan(step, jnp.zeros(4), jax.random.split(key, steps))[1].sum()

    weights, key = mlp_weights(4, 64, 64, 2), jax.random.key(0)
    if games is None:
        return rollout, (weights, key)
    return jax.vmap(rollout, (None, 0)), (weights, jax.random.split(key, games))


def newton(steps: int = 500) -> Simulation:
    """Follows the root of four equations as their right side moves, by one Newton step each."""

    def follow(matrix: Array, sides: Array) -> Array:
        def step(x: Array, side: Array) -> tuple[Array, Array]:
            def residual(x: Array) -> Array:
                return matrix @ x + 0.1 * x**3 - side

            x -= jnp.linalg.solve(jax.jacfwd(residual)(x), residual(x))
            return x, x

        return lax.scan(step, jnp.zeros(4), sides)[1]

    matrix = normal(0, 4, 4, scale=0.3) + 2 * np.eye(4, dtype=np.float32)
    return follow, (matrix, normal(1, steps, 4, scale=0.05).cumsum(0))


def kalman(steps: int = 500) -> Simulation:
    """The gradient of a Kalman filter's log likelihood, with four states and two measurements."""

    def log_likelihood(model: dict[str, Array], measurements: Array) -> Array:
        move, view = model["move"], model["view"]

        def step(state: Any, measured: Array) -> Any:
            mean, covariance = move @ state[0], move @ state[1] @ move.T + jnp.diag(model["drift"])
            spread = view @ covariance @ view.T + jnp.diag(model["noise"])
            factor, surprise = jnp.linalg.cholesky(spread), measured - view @ mean
            gain = jax.scipy.linalg.cho_solve((factor, True), view @ covariance).T
            white = jax.scipy.linalg.solve_triangular(factor, surprise, lower=True)
            state = mean + gain @ surprise, covariance - gain @ spread @ gain.T
            return state, -white @ white / 2 - jnp.log(jnp.diag(factor)).sum()

        return lax.scan(step, (jnp.zeros(4), jnp.eye(4)), measurements)[1].sum()

    model = {
        "move": 0.8 * np.eye(4, dtype=np.float32) + normal(0, 4, 4, scale=0.05),
        "view": normal(1, 2, 4),
        "drift": np.full(4, 0.1, np.float32),
        "noise": np.full(2, 0.5, np.float32),
    }
    return jax.grad(log_likelihood), (model, normal(2, steps, 2))


def heat(size: int = 256, steps: int = 200) -> Simulation:
    """The heat equation, with a fixed boundary."""

    def step(_: Array, u: Array) -> Array:
        around = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
        return u.at[1:-1, 1:-1].add(0.2 * (around - 4 * u[1:-1, 1:-1]))

    return lambda u: lax.fori_loop(0, steps, step, u), (normal(0, size, size),)


def gray_scott(size: int = 256, steps: int = 100) -> Simulation:
    """Reaction and diffusion on a torus."""

    def laplacian(u: Array) -> Array:
        return sum(jnp.roll(u, shift, axis) for shift in (1, -1) for axis in (0, 1)) - 4 * u

    def step(state: Any, _: None) -> Any:
        u, v = state
        reaction = u * v * v
        du = 0.16 * laplacian(u) - reaction + 0.035 * (1 - u)
        dv = 0.08 * laplacian(v) + reaction - 0.1 * v
        return (u + du, v + dv), None

    v = abs(normal(0, size, size, scale=0.1))
    return lambda u, v: lax.scan(step, (u, v), length=steps)[0], (1 - v, v)
