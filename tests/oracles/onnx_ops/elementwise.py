import jprim

NODES = {
    "Reciprocal": jprim.reciprocal,
    "Clip": jprim.clip,
    "Where": lambda condition, x, y: jprim.masked_fill(y, condition, x),
}
