"""Races an unedited model under `recompose` against plain JAX, or says what is installed."""

import argparse
import platform

import jax
import jaxlib
import numpy as np

import jprim
from jprim._demo import race
from jprim.kernels.cpu import library


def info() -> dict[str, object]:
    failure = library.failure()
    return {
        "jprim": jprim.__version__,
        "jax": jax.__version__,
        "jaxlib": jaxlib.__version__,
        "numpy": np.__version__,
        "python": platform.python_version(),
        "system": platform.platform(),
        "devices": f"{jax.device_count()} x {jax.devices()[0].device_kind}",
        "kernels": f"not loaded, because {failure}" if failure else "loaded",
        "instruction set": library.instruction_set() or "none",
        "products of bytes, of bfloat16": (
            library.multiplies_bytes(),
            library.multiplies_bfloat16(),
        ),
        "threads": "unknown" if failure else library.threads(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m jprim", description=__doc__)
    parser.add_argument("--steps", type=int, default=30, help="training steps (default: 30)")
    parser.add_argument("--info", action="store_true", help="print what a bug report needs")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error(f"--steps is {args.steps}, but must be at least 1")
    if args.info:
        print("\n".join(f"{name:16}{value}" for name, value in info().items()))
    else:
        race.run(args.steps)


if __name__ == "__main__":
    main()
