"""Runs the random calls on a folder of libraries that were built with sanitizers."""

import subprocess
import sys
from pathlib import Path

from tests.kernels.kernel_properties import runner

DRAWS = range(12, 17)


def main(folder):
    # Python has neither, and the sanitizer must find C++'s exceptions when it starts.
    runtimes = [
        subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    _, decomposed = runner.results("decomposition", DRAWS)
    built = [path.stem.removeprefix("libjprim_") for path in Path(folder).glob("libjprim_*.so")]
    assert built
    for isa in built:
        loaded, native = runner.results("native", DRAWS, folder, JPRIM_CPU_ISA=isa, **environment)
        assert loaded == isa
        for name in runner.PROPERTIES:
            runner.assert_agree(name, native[name], decomposed[name])
        print(f"{isa}: {len(native) * len(DRAWS)} calls agree, with no report", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
