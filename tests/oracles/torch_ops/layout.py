import functools

import torch

from tests.oracles import random_calls
from tests.oracles.compare import Oracle


def flatten(x, *, start_axis=0, stop_axis=-1):
    return torch.flatten(x, start_axis, stop_axis)


def squeeze(x, axis=None):
    return x.squeeze() if axis is None else x.squeeze(axis)


def unsqueeze(x, axis):
    return functools.reduce(torch.unsqueeze, [axis] if isinstance(axis, int) else axis, x)


ORACLES = {
    "flatten": Oracle(flatten, random_calls.flatten),
    "squeeze": Oracle(squeeze, random_calls.squeeze),
    "unsqueeze": Oracle(unsqueeze, random_calls.unsqueeze),
    "stack": Oracle(lambda arrays, axis=0: torch.stack(list(arrays), axis), random_calls.stack),
    "unstack": Oracle(lambda x, *, axis=0: x.unbind(axis), random_calls.unstack),
}
