"""Times jprim beside plain JAX and PyTorch, and prints Markdown tables."""

import argparse
import os

import jax
import torch

import jprim
from benchmarks import crossover, finetuning, ops, safety, tracing

# The model goes first, because the single ops change the allocator's settings.
SUITES = {
    "finetuning": finetuning.run,
    "ops": ops.run,
    "tracing": tracing.run,
    "safety": safety.run,
    "crossover": crossover.run,
}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("--only", nargs="+", choices=SUITES, default=["finetuning", "ops", "tracing"])
parser.add_argument("--rounds", type=int, default=15, help="turns per contestant (default: 15)")
args = parser.parse_args()

print(
    f"JAX {jax.__version__} on {jax.default_backend()}, PyTorch {torch.__version__}, "
    f"{os.cpu_count()} cores, CPU kernels: {jprim.load_kernels()}"
)
for name, run in SUITES.items():
    if name in args.only:
        run(args.rounds)
