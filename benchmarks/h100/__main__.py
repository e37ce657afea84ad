"""Prints a Markdown table of what jprim costs on an H100 over plain JAX: compiled, not run."""

import argparse
import re

from benchmarks.h100.comparison import plans, ratios, rows

parser = argparse.ArgumentParser(prog="python -m benchmarks.h100", description=__doc__)
parser.add_argument("only", nargs="?", default="", metavar="REGEX", help="the rows (default: all)")
only = parser.parse_args().only

print("| program | launches | traffic | temporaries | collectives | their bytes |")
print("| --- | ---: | ---: | ---: | ---: | ---: |")
for row in rows():
    if re.search(only, str(row)):
        (ours, plain), (traffic, temporaries, sent) = plans(row), ratios(row)
        cells = f"{row} | {ours.launches} / {plain.launches} | {traffic:.2f} | {temporaries:.2f}"
        collectives = f"{ours.rounds} / {plain.rounds} | {sent:.2f}" if row.split else "|"
        print(f"| {cells} | {collectives} |", flush=True)
