"""Times `freeze` beside dedicated inference engines, and prints Markdown tables."""

import argparse
import importlib

import jax

import jprim
from benchmarks import timing

# Each suite's module and function. They need different extras, so only those that run are imported.
SUITES = {
    "engines": ("engines", "run"),
    "tokens": ("tokens", "run"),
    "accuracy": ("tokens", "run_accuracy"),
    "generate": ("generate", "run"),
}

parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
parser.add_argument("--only", nargs="+", choices=SUITES, default=["engines", "tokens", "accuracy"])
parser.add_argument("--models", default="", metavar="REGEX", help="the rows of `engines`")
parser.add_argument("--rounds", type=int, default=7, help="turns per contestant (default: 7)")
args = parser.parse_args()

allocator = timing.choose_allocator()
timing.keep_compiled_programs()
print(f"JAX {jax.__version__}, {timing.processor()}, {jprim.load_kernels()}, {allocator}")
for module, function in map(SUITES.get, args.only):
    getattr(importlib.import_module(f"benchmarks.serving.{module}"), function)(
        args.rounds, args.models
    )
