"""Times jprim beside plain JAX and PyTorch, and prints Markdown tables."""

import argparse
import os

import jprim
from benchmarks import crossover, ops, safety, timing, tracing
from benchmarks.models import tables

# The models go first, because the single ops change the allocator's settings.
SUITES = {
    "models": lambda rounds: tables.run(rounds, args.torch_compile),
    "layouts": tables.run_layouts,
    "scaling": tables.run_scaling,
    "ops": lambda rounds: ops.run(rounds, args.ops),
    "tracing": tracing.run,
    "safety": safety.run,
    "crossover": lambda rounds: crossover.run(rounds, args.ops),
}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("--only", nargs="+", choices=SUITES, default=["models", "ops", "tracing"])
parser.add_argument("--rounds", type=int, default=15, help="turns per contestant (default: 15)")
parser.add_argument(
    "--ops", default="", metavar="REGEX", help="the single ops to time (default: all)"
)
parser.add_argument(
    "--torch-compile",
    action="store_true",
    help="time the models under torch.compile too, which takes minutes",
)
args = parser.parse_args()

print(f"{timing.use_default_device()}, {os.cpu_count()} cores, CPU kernels: {jprim.load_kernels()}")
for name, run in SUITES.items():
    if name in args.only:
        run(args.rounds)
