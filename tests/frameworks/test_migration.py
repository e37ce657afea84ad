"""The two calls in each row of docs/migration.md agree. Paddle's rows are among the oracles."""

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

from tests.frameworks import migration


@pytest.mark.slow
@migration.for_each_row("Flax")
def test_from_flax(theirs, ours):
    names = migration.arrays()
    wanted = eval(theirs, {"nn": nn, "optax": optax, **names})
    if isinstance(wanted, nn.Module):
        wanted, variables = applied(wanted, names)
        names |= variables
    migration.check(ours, names, wanted)


def applied(layer, names):
    """A layer's result and new statistics, and its random variables under the page's names."""
    x, key = names["ids" if isinstance(layer, nn.Embed) else "x"], jax.random.key(0)
    options = {"rng": key} if isinstance(layer, nn.Dropout) else {}
    rng = np.random.default_rng(1)
    types = jax.eval_shape(lambda: layer.init(key, x, **options))
    variables = jax.tree.map(lambda v: np.float32(rng.uniform(0.5, 1, v.shape)), types)
    y, updated = layer.apply(variables, x, mutable="batch_stats", **options)
    renamed = {"embedding": "table", "mean": "running_mean", "var": "running_var"}
    flat = {renamed.get(k, k): v for group in variables.values() for k, v in group.items()}
    return [y, updated], flat


@pytest.mark.slow
@pytest.mark.torch
@migration.for_each_row("PyTorch")
def test_from_pytorch(theirs, ours):
    import torch

    torch.manual_seed(0)
    migration.check_tensors(theirs, ours, torch.tensor, torch=torch, F=torch.nn.functional)
