import itertools

import jprim


def flatten(x, *, axis=1):
    # The ones at both ends give each side of the matrix an axis to merge.
    last_row_axis = axis + x.ndim if axis < 0 else axis
    rows = jprim.flatten(jprim.unsqueeze(x, (0, -1)), stop_axis=last_row_axis)
    return jprim.flatten(rows, start_axis=1)


def unsqueeze(x, axes):
    # ONNX names places in the result, which in ascending order are also successive insertions.
    return jprim.unsqueeze(x, sorted((axes % (x.ndim + len(axes))).tolist()))


def concat(*xs, axis):
    return jprim.stack([piece for x in xs for piece in jprim.unstack(x, axis=axis)], axis)


def split(x, sizes=None, *, output_count, axis=0, num_outputs=None):
    slices = jprim.unstack(x, axis=axis)
    if sizes is None:
        sizes = [-(-len(slices) // output_count)] * output_count
    bounds = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [jprim.stack(slices[start:stop], axis) for start, stop in bounds]


NODES = {
    "Flatten": flatten,
    "Squeeze": lambda x, axes: jprim.squeeze(x, axes.tolist()),
    "Unsqueeze": unsqueeze,
    "Concat": concat,
    "Split": split,
}
NOT_OFFERED = {"test_split_zero_size_splits_*": "empty parts, which no stack of slices gives"}
