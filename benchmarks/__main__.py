"""Times jprim beside plain JAX and PyTorch, and prints Markdown tables."""

import argparse
import os

import jax
import torch

import jprim
from benchmarks import finetuning, ops, tracing

SUITES = {"ops": ops.run, "finetuning": finetuning.run, "tracing": tracing.run}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("--only", nargs="+", choices=SUITES, default=list(SUITES))
parser.add_argument("--rounds", type=int, default=15, help="turns per contestant (default: 15)")
args = parser.parse_args()

print(
    f"JAX {jax.__version__} on {jax.default_backend()}, PyTorch {torch.__version__}, "
    f"{os.cpu_count()} cores, CPU kernels: {jprim.load_kernels()}"
)
for suite in args.only:
    SUITES[suite](args.rounds)
