"""Loops of small ops and stencils under `recompose`, against plain JAX and Numba."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import jax

from benchmarks import checks, programs, timing
from benchmarks.suites import Row, Rows
from models.simulations import Simulation, by_hand, in_numba, with_libraries

SIMULATIONS: dict[str, Callable[[], Simulation]] = {
    "gradient of RK4 on 36 variables": by_hand.lorenz96,
    "gradient through 24 scalar states": by_hand.neurons,
    "gradient of a neural ODE of width 16": by_hand.neural_ode,
    "Metropolis sampler": by_hand.metropolis,
    "tabular Q-learning": by_hand.q_learning,
    "CartPole, 2x64 policy, 1 game": by_hand.cartpole,
    "CartPole, 2x64 policy, 16 games": functools.partial(by_hand.cartpole, 16),
    "Newton steps with a 4x4 solve": by_hand.newton,
    "gradient of a Kalman filter": by_hand.kalman,
    "heat equation, 256x256": by_hand.heat,
    "Gray-Scott, 256x256": by_hand.gray_scott,
    "diffrax: Tsit5, two variables": with_libraries.predators,
    "diffrax: Kvaerno5, stiff, float64": with_libraries.robertson,
    "diffrax: gradient of a neural ODE": with_libraries.diffrax_neural_ode,
    "NumPyro: NUTS, eight schools, float64": with_libraries.eight_schools,
    "BlackJAX: HMC, float64": with_libraries.blackjax_hmc,
    "Optimistix: 100 Newton solves": with_libraries.optimistix_roots,
    "Optimistix: BFGS, float64": with_libraries.optimistix_bfgs,
}
IN_NUMBA: dict[Any, Callable[..., Any]] = {
    by_hand.newton: in_numba.newton,
    by_hand.heat: in_numba.heat,
    by_hand.gray_scott: in_numba.gray_scott,
}


def measure(name: str, rounds: int) -> Row:
    with jax.enable_x64("float64" in name):
        fn, args = SIMULATIONS[name]()
        calls, compiling = programs.first_calls(lambda rewrite: rewrite(fn), args)
        if peer := IN_NUMBA.get(SIMULATIONS[name]):
            calls["Numba"] = functools.partial(peer, *args)
        ours = calls["jprim"]()
        for who, call in calls.items():
            checks.check_distance(who, ours, call(), checks.SMOOTH)
        return {"seconds": timing.race(calls, rounds), "compiling": compiling}


def rows(options: argparse.Namespace) -> Rows:
    return ((name, functools.partial(measure, name, options.rounds)) for name in SIMULATIONS)
