import jax

import jprim


def dropout(x, p=None, training=None, *, ratio=0.5, seed=0):
    # Before opset 12 the rate was an attribute.
    p = ratio if p is None else p
    y, mask = jprim.dropout(x, jax.random.key(seed), p, training=bool(training), return_mask=True)
    return y, mask.astype(bool)


NODES = {"Dropout": dropout}
NOT_OFFERED = {
    f"test_training_dropout{variant}": "masks drawn by NumPy's generator"
    for variant in ("", "_mask", "_default", "_default_mask")
}
