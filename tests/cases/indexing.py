import numpy as np

import jprim
from tests.cases.records import Case, Floats, Ints, Rejected, Sample


def embedding(ids, table, *, padding_idx=None):
    table = np.array(table)
    if padding_idx is not None:
        table[padding_idx] = 0
    return table[ids]


CASES = [
    Case(
        jprim.embedding,
        embedding,
        [
            Sample(Ints("b", "m", below=6), Floats(6, "n")),
            Sample(Ints("b", "n", below=3), Floats(3, "k"), padding_idx=0),
            Sample(Ints("b", "n", below=3), Floats(3, "k"), padding_idx=-1),
            Sample(Ints(below=3), Floats(3, 2)),
            Sample(Ints(0, 2, below=3), Floats(3, 2)),
            Sample(Ints(0, below=1), Floats(0, 2)),
        ],
        [
            Rejected(Sample(np.array([0, 3]), Floats(3, 2)), IndexError, "ids holds 3"),
            Rejected(Sample(-1, Floats(3, 2)), IndexError, "ids holds -1"),
            Rejected(Sample(Floats(2), Floats(3, 2)), TypeError, "ids has dtype float32"),
            Rejected(Sample(0, Floats(3)), ValueError, r"table has shape \(3,\)"),
            Rejected(Sample(0, Floats(3, 2), padding_idx=3), ValueError, "padding_idx is 3"),
        ],
        linear_in=(1,),
    )
]
