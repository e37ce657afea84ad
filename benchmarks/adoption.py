"""Training steps of unedited Flax models: plain, through each of jprim's doors, and by hand."""

import argparse
import gc
import time
from collections.abc import Iterator, Sequence
from typing import Any

import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jprim
from benchmarks import timing
from models import flax_models

MODELS = {
    "mobilenet": ("MobileNetV2, 8x128x128", flax_models.mobilenet_v2),
    "resnet": ("ResNet-18, 8x128x128", flax_models.resnet18),
    "transformer": ("transformer, 8x128", flax_models.transformer),
    "mlp": ("MLP, 128x784", flax_models.mlp),
}
# The plain Flax that each contestant is compared with.
BASELINES = {
    "linen": "linen",
    "linen.interceptor": "linen",
    "recompose": "linen",
    "by hand": "linen",
    "NNX": "NNX",
    "nnx.convert": "NNX",
}
OPTIMIZER = optax.adamw(1e-4)
# A compilation is short and noisy for a small model, so it is repeated for about this long.
COMPILING = 1.0
# The least time for which a model's steps are raced.
RACING = 4.0


def _sharding(*axes: str) -> jax.NamedSharding | None:
    if jax.device_count() == 1:
        return None
    return jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("data",)), jax.P(*axes))


class Step:
    """A compiled training step, and the state that it carries forward."""

    def __init__(
        self, loss: Any, params: Any, state: Any, batch: Any, door: Any = lambda step: step
    ) -> None:
        def step(carried: Any, batch: Any) -> Any:
            params, state, moments = carried
            (value, state), grads = jax.value_and_grad(loss, has_aux=True)(params, state, *batch)
            updates, moments = OPTIMIZER.update(grads, moments, params)
            return (optax.apply_updates(params, updates), state, moments), value

        shapes = jax.eval_shape(OPTIMIZER.init, params)
        moments = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
        # A copy, because the step donates it.
        self.carried = jax.device_put(jax.tree.map(jnp.copy, (params, state, moments)), _sharding())
        self.batch = jax.device_put(batch, _sharding("data"))
        seconds: list[float] = []
        while sum(seconds) < COMPILING:
            jax.clear_caches()
            gc.collect()
            start = time.perf_counter()
            jitted = jax.jit(door(step), donate_argnums=0)
            self.compiled = jitted.lower(self.carried, self.batch).compile()
            seconds.append(time.perf_counter() - start)
        self.compile_time = min(seconds)

    def __call__(self) -> Any:
        self.carried, loss = jax.block_until_ready(self.compiled(self.carried, self.batch))
        return loss

    def first_results(self) -> tuple[Any, Any]:
        """The loss, and the gradient as Adam's first moment holds it after one step."""
        return self(), jax.tree.map(np.array, optax.tree.get(self.carried[2], "mu"))


def _steps(workload: flax_models.Workload) -> dict[str, Step]:
    batch = workload.inputs, workload.labels
    loss, *variables = flax_models.linen_loss(workload.linen, workload.inputs)
    intercepted = nn.intercept_methods(jprim.linen.interceptor)(loss)
    by_hand = flax_models.loss_of(workload.apply_with(jprim), jprim.cross_entropy)
    model = workload.build_nnx()
    return {
        "linen": Step(loss, *variables, batch),
        "linen.interceptor": Step(intercepted, *variables, batch),
        "recompose": Step(loss, *variables, batch, jprim.recompose),
        "by hand": Step(by_hand, *variables, batch),
        "NNX": Step(*flax_models.nnx_loss(model), batch),
        "nnx.convert": Step(*flax_models.nnx_loss(jprim.nnx.convert(model)), batch),
    }


def _check(title: str, steps: dict[str, Step], tolerance: float) -> None:
    results = {name: step.first_results() for name, step in steps.items()}
    for name, baseline in BASELINES.items():
        (loss, gradient), (wanted_loss, wanted) = results[name], results[baseline]
        timing.check_agreement(f"{title}, {name}", loss, wanted_loss)
        timing.check_gradients(f"{title}, {name}", gradient, wanted, tolerance)


def _rows(models: Sequence[str], rounds: int) -> Iterator[list[str]]:
    for title, workload in map(MODELS.__getitem__, models):
        steps = _steps(workload())
        _check(title, steps, timing.SMOOTH if "transformer" in title else timing.PAST_RELUS)
        timings = timing.measure(steps, rounds, RACING)
        seconds = {name: measured.seconds for name, measured in timings.items()}
        for name, baseline in BASELINES.items():
            compile_time = steps[name].compile_time
            yield [
                title,
                name,
                timing.milliseconds(seconds[name]),
                timing.ratio(seconds[baseline], seconds[name]),
                timing.ratio(seconds[name], seconds["by hand"]),
                f"{compile_time:.2f}",
                timing.ratio(compile_time, steps[baseline].compile_time),
                str(steps[name].compiled.as_text().count(" all-reduce(")),
                *timing.steadiness([timings[name]]),
            ]


def run(rounds: int, models: Sequence[str] = tuple(MODELS)) -> None:
    timing.print_table(
        "Flax training steps with AdamW (compiling includes tracing)",
        [
            *("model", "computed by", "step, ms", "speed-up over Flax", "time over by hand"),
            *("compiling, s", "compiling over Flax", "all-reduces", *timing.STEADINESS),
        ],
        _rows(models, rounds),
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.adoption", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=4, help="least turns for each (default: 4)")
    parser.add_argument(
        "--cpu-devices", type=int, default=1, help="how many share the batch (default: 1)"
    )
    timing.add_allocator_flag(parser)
    args = parser.parse_args()
    allocator = timing.choose_allocator(args.default_allocator)
    jax.config.update("jax_num_cpu_devices", args.cpu_devices)
    print(
        f"JAX {jax.__version__} on {jax.default_backend()}, Flax {flax.__version__}, "
        f"{timing.processor()}, CPU kernels: {jprim.load_kernels()}, {allocator}"
    )
    run(args.rounds, args.only)


if __name__ == "__main__":
    main()
