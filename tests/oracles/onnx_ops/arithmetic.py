import jprim

NODES = {
    "Add": jprim.add,
    "Sub": jprim.subtract,
    "Mul": jprim.multiply,
    "Div": jprim.divide,
    "Sum": lambda *xs: jprim.add_n(xs),
    "Sqrt": jprim.sqrt,
}
NOT_OFFERED = {"test_div_*int*": "integer division that truncates"}
