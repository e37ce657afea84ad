"""Another library's dropout, made to drop what jprim drops."""

import jax
import numpy as np

from tests.ops.cases import dropout as reference

# Enough for some copy of each element to be kept, at any rate up to 0.6.
COPIES = 64


def replayed(dropout, *, stack, to_numpy, to_tensor):
    """`dropout(x, p, training, mode)` with jprim's signature and masks.

    Libraries draw other masks. So this drops from many copies of x, and where jprim keeps an
    element, takes it from a copy that kept it: its scaling and gradient are still the library's.
    """

    def oracle(x, key=None, p=0.5, *, mode="upscale_in_train", return_mask=False, **options):
        with jax.enable_x64():
            ones = np.ones(x.shape)
            _, mask = reference.dropout(
                ones, key, p, mode="downscale_in_infer", return_mask=True, **options
            )
        training = options.get("training", True)
        copies = dropout(stack([x] * COPIES), p, training, mode)
        largest = np.abs(to_numpy(copies)).argmax(0)
        chosen = np.equal.outer(np.arange(COPIES), largest)
        # At these rates the library's own mask is known, and so is compared too.
        is_random = training and 0 < p < 1
        y = (copies * to_tensor(np.float64(chosen * mask if is_random else chosen))).sum(0)
        return (y, to_tensor(mask)) if return_mask else y

    return oracle
