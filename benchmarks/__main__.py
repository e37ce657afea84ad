"""Times jprim beside plain JAX and PyTorch, and prints Markdown tables."""

import argparse

import jprim
from benchmarks import ops, safety, timing, tracing
from benchmarks.models import tables

SUITES = {
    "models": lambda rounds: tables.run(rounds, args.models, args.torch_compile),
    "layouts": lambda rounds: tables.run_layouts(rounds, args.models),
    "bfloat16": lambda rounds: tables.run_bfloat16(rounds, args.models),
    "compiling": lambda rounds: tables.run_compiling(args.models),
    "scaling": lambda rounds: tables.run_scaling(rounds, args.models),
    "ops": lambda rounds: ops.run(rounds, args.ops),
    "tracing": tracing.run,
    "safety": safety.run,
}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("--only", nargs="+", choices=SUITES, default=["models", "ops", "tracing"])
parser.add_argument("--rounds", type=int, default=15, help="turns per contestant (default: 15)")
parser.add_argument(
    "--ops", default="", metavar="REGEX", help="the single ops to time (default: all)"
)
parser.add_argument(
    "--models", default="", metavar="REGEX", help="the whole models to time (default: all)"
)
parser.add_argument(
    "--torch-compile",
    action=argparse.BooleanOptionalAction,
    default=True,
    help="time the models under torch.compile too, whose first run takes minutes (default: yes)",
)
parser.add_argument(
    "--warm",
    action="store_true",
    help="compile and check the whole models, keep the programs under build/, and time nothing",
)
timing.add_allocator_flag(parser)
args = parser.parse_args()
if args.rounds < 1:
    parser.error(f"--rounds is {args.rounds}, but must be at least 1")
if (args.warm or "models" in args.only) and not tables.matching(args.models):
    parser.error(f"--models {args.models!r} matches none of: {'; '.join(tables.MODELS)}")

allocator = timing.choose_allocator(args.default_allocator)
timing.keep_compiled_programs()
print(
    f"{timing.use_default_device()}, {timing.processor()}, "
    f"CPU kernels: {jprim.load_kernels()}, {allocator}"
)
if args.warm:
    tables.warm(args.models, args.torch_compile)
else:
    for name, run in SUITES.items():
        if name in args.only:
            run(args.rounds)
