import jprim
from tests.cases.records import Case, Floats, Rejected, Sample

CASES = [
    Case(
        jprim.linear,
        lambda x, kernel, bias=0, *, precision=None: x @ kernel + bias,
        [
            Sample(Floats("b", "m", "n"), Floats("n", "k"), Floats("k")),
            Sample(Floats("n"), Floats("n", "k"), precision="highest"),
            Sample(Floats(0, 3), Floats(3, 2), Floats(2)),
            Sample(Floats(3, 0), Floats(0, 2), Floats(2)),
        ],
        [
            Rejected(Sample(Floats(2, 3), Floats(4, 3)), ValueError, "x has 3 features"),
            Rejected(Sample(Floats(2, 3), Floats(3)), ValueError, r"kernel has shape \(3,\)"),
            Rejected(Sample(Floats(), Floats(1, 3)), ValueError, r"x has shape \(\)"),
            Rejected(
                Sample(Floats(3), Floats(3, 2), Floats(3)), ValueError, "kernel has 2 outputs"
            ),
            Rejected(
                Sample(Floats(3), Floats(3, 2), precision="best"), ValueError, "(?i)precision"
            ),
        ],
    )
]
