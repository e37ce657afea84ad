"""Simulations through diffrax, NumPyro, BlackJAX and Optimistix, as their manuals use them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from models.simulations import Simulation
from models.simulations.by_hand import mlp, mlp_weights, normal


def _solved(slope: Any, solver: Any, first: Array, times: Array, args: Any, **options: Any) -> Any:
    import diffrax

    return diffrax.diffeqsolve(
        diffrax.ODETerm(slope),
        solver,
        0.0,
        times[-1],
        options.pop("dt0", 0.01),
        first,
        args,
        saveat=diffrax.SaveAt(ts=times),
        **options,
    ).ys


def predators() -> Simulation:
    """Lotka and Volterra's equations, by Tsit5 with adaptive steps."""
    import diffrax

    def slope(_: Array, y: Array, rates: Array) -> Array:
        prey, hunters = y
        return y * jnp.array([rates[0] - rates[1] * hunters, rates[2] * prey - rates[3]])

    def solve(first: Array, rates: Array) -> Array:
        control, times = diffrax.PIDController(1e-5, 1e-5), jnp.linspace(0, 100, 100)
        return _solved(slope, diffrax.Tsit5(), first, times, rates, stepsize_controller=control)

    return solve, (np.float32([1, 1]), np.float32([1.1, 0.4, 0.1, 0.4]))


def robertson() -> Simulation:
    """Robertson's stiff reactions, by Kvaerno5. It needs float64."""
    import diffrax

    def slope(_: Array, y: Array, rates: Array) -> Array:
        slow, fast, back = rates * jnp.array([y[0], y[1] ** 2, y[1] * y[2]])
        return jnp.array([back - slow, slow - fast - back, fast])

    def solve(first: Array, rates: Array) -> Array:
        options = {"stepsize_controller": diffrax.PIDController(1e-8, 1e-8), "dt0": 2e-4}
        return _solved(slope, diffrax.Kvaerno5(), first, jnp.logspace(-4, 4, 9), rates, **options)

    return solve, (np.array([1.0, 0, 0]), np.array([0.04, 3e7, 1e4]))


def diffrax_neural_ode() -> Simulation:
    """The gradient of 100 steps of Tsit5 through a network of width 16."""
    import diffrax

    def loss(weights: Any, first: Array, targets: Array) -> Array:
        def slope(_: Array, y: Array, weights: Any) -> Array:
            return mlp(weights, y)

        found = _solved(slope, diffrax.Tsit5(), first, jnp.linspace(0, 1, 20), weights)
        return jnp.mean((found - targets) ** 2)

    return jax.grad(loss), (mlp_weights(2, 16, 16, 2), normal(0, 2), normal(1, 20, 2))


def eight_schools(draws: int = 100) -> Simulation:
    """NumPyro's NUTS, on the eight schools of Rubin (1981). It needs float64 to be repeatable."""
    import numpyro
    from numpyro import distributions

    def model(errors: Array, effects: Array) -> None:
        mean = numpyro.sample("mean", distributions.Normal(0, 5))
        spread = numpyro.sample("spread", distributions.HalfCauchy(5))
        with numpyro.plate("schools", 8):
            offsets = numpyro.sample("offsets", distributions.Normal())
            numpyro.sample(
                "effects", distributions.Normal(mean + spread * offsets, errors), obs=effects
            )

    def sample(key: Array, errors: Array, effects: Array) -> Any:
        kernel = numpyro.infer.NUTS(model, step_size=0.2)
        chain = numpyro.infer.MCMC(kernel, num_warmup=0, num_samples=draws, progress_bar=False)
        chain.run(key, errors, effects)
        return chain.get_samples()

    errors, effects = [15.0, 10, 16, 11, 9, 11, 10, 18], [28.0, 8, -3, 7, -1, 1, 18, 12]
    return sample, (jax.random.key(0), np.array(errors), np.array(effects))


def blackjax_hmc(draws: int = 200) -> Simulation:
    """BlackJAX's HMC with a dense mass matrix, on a linear regression. It needs float64 too."""
    import blackjax

    def sample(key: Array, features: Array, targets: Array) -> Array:
        def log_density(x: Array) -> Array:
            return jax.scipy.stats.t.logpdf(features @ x - targets, 4).sum() - x @ x / 2

        hmc = blackjax.hmc(log_density, 0.05, jnp.eye(4) + 0.1, 10)

        def step(state: Any, key: Array) -> Any:
            state = hmc.step(key, state)[0]
            return state, state.position

        return lax.scan(step, hmc.init(jnp.zeros(4)), jax.random.split(key, draws))[1]

    return sample, (jax.random.key(0), np.float64(normal(0, 30, 4)), np.float64(normal(1, 30)))


def optimistix_roots(count: int = 100) -> Simulation:
    """Optimistix's Newton method on one system of three equations after another."""
    import optimistix

    def roots(matrix: Array, sides: Array) -> Array:
        def residual(x: Array, side: Array) -> Array:
            return matrix @ x + jnp.sin(x) / 2 - side

        def root(side: Array) -> Array:
            solver = optimistix.Newton(1e-5, 1e-5)
            return optimistix.root_find(residual, solver, jnp.zeros(3), side).value

        return lax.map(root, sides)

    return roots, (
        normal(0, 3, 3, scale=0.3) + 2 * np.eye(3, dtype=np.float32),
        normal(1, count, 3),
    )


def optimistix_bfgs() -> Simulation:
    """Optimistix's BFGS on Rosenbrock's valley in eight dimensions. It needs float64."""
    import optimistix

    def valley(x: Array, _: None) -> Array:
        return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

    def minimise(first: Array) -> Array:
        return optimistix.minimise(
            valley, optimistix.BFGS(1e-10, 1e-10), first, max_steps=2000
        ).value

    return minimise, (np.zeros(8),)
