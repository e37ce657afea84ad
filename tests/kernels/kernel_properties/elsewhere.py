"""Runs the random calls on libraries from another compiler, or for another processor."""

import argparse
import subprocess
from pathlib import Path

from tests.kernels.kernel_properties import runner

FIRST = 12


def with_sanitizers():
    # Python has neither, and the sanitizer must find C++'s exceptions when it starts.
    runtimes = [
        subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    return {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sanitizers", action="store_true", help="the libraries have them")
    parser.add_argument("--python", type=str.split, help="the command that runs the libraries")
    parser.add_argument("--only", default="", metavar="REGEX", help="the kinds of call")
    parser.add_argument("--draws", type=int, default=5)
    args = parser.parse_args()

    draws, environment = (
        range(FIRST, FIRST + args.draws),
        with_sanitizers() if args.sanitizers else {},
    )
    _, decomposed = runner.results("decomposition", draws, only=args.only)
    built = [path.stem.removeprefix("libjprim_") for path in args.folder.glob("libjprim_*.so")]
    assert built and decomposed
    for isa in built:
        loaded, native = runner.results(
            "native",
            draws,
            args.folder.resolve(),
            only=args.only,
            command=args.python,
            JPRIM_CPU_ISA=isa,
            **environment,
        )
        assert loaded == isa
        for name in decomposed:
            runner.assert_agree(name, native[name], decomposed[name], reach_all=args.draws >= 5)
        print(f"{isa}: {len(native) * len(draws)} calls agree", flush=True)


if __name__ == "__main__":
    main()
