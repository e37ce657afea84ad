"""Writes what a user of a release may have: the programs in its docs, and stored data.

`python -m tests.engine.released.store FOLDER` writes them from this checkout. Add a folder for
each release, and never write one again.
"""

import json
import pickle
import sys
from pathlib import Path

import flax.serialization
import jax
import numpy as np

import jprim
from jprim.lowering.labels import labels
from tests.examples import pages
from tests.ops import cases
from tests.optional import nnx

X = np.linspace(-2, 3, 64, dtype=np.float32).reshape(1, 4, 4, 4) ** 3 % 1.7
LABELS = np.int32([[[0, 3], [2, 1]]])


def exported_function(x):
    x = jprim.max_pool2d(jprim.gelu(jprim.layer_norm(x)), 2)
    return jprim.cross_entropy(jprim.dot_product_attention(x, x, x, is_causal=True), LABELS)


def saved_function(params, ids, *, flip):
    x = jprim.layer_norm(params["table"][ids]) + jax.numpy.arange(ids.shape[1])[:, None] / 8

    def step(state, row):
        state = jax.nn.gelu(state @ params["kernel"] + row)
        return state, state.argmax(-1)

    state, best = jax.lax.scan(step, x[:, 0], x.swapaxes(0, 1), reverse=flip)
    return {"state": jax.nn.softmax(state), "best": best.T, "norm": jax.numpy.linalg.qr(X[0, 0])[1]}


def saved_weights():
    """Integers up to 127 times a power of 2, which int8 holds exactly."""
    values = (np.arange(512, dtype=np.float32) ** 2 % 251 - 125).reshape(2, 16, 16)
    values[:, range(16), range(16)] = 127
    return {"table": values[0] / 64, "kernel": values[1] / 512}


def save_function(path):
    ids = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, length"), np.int32)
    jprim.freeze(saved_function, saved_weights(), weights="int8").save(path, ids, flip=True)


def flax_model(seed=0):
    rngs = nnx.Rngs(seed)
    return nnx.Sequential(
        nnx.Conv(4, 4, (2, 2), rngs=rngs),
        nnx.BatchNorm(4, use_running_average=True, rngs=rngs),
        nnx.GroupNorm(4, 2, rngs=rngs),
        nnx.MultiHeadAttention(2, 4, decode=False, rngs=rngs, keep_rngs=False),
        nnx.LayerNorm(4, rngs=rngs),
        nnx.Linear(4, 3, rngs=rngs),
        nnx.RMSNorm(3, rngs=rngs),
    )


def composite_names(name):
    """The operands and attributes that an op's composite may have, and one call's results."""
    case = cases.ALL[name]
    sample, binder = case.samples[0], case.op._binder
    call = jax.make_jaxpr(sample.bind(case.op))(*sample.arrays()).eqns[0].params["call"]
    return {
        "operands": list(binder.operand_names),
        "attributes": sorted(binder.option_names - {"out_sharding"}),
        "results": [label.name for label in labels(call)[len(call.in_avals) :]],
    }


def write_table(path, table):
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in table.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main():
    folder = Path(sys.argv[1])
    folder.mkdir()
    (folder / "programs").mkdir()
    for page, program in pages.programs().items():
        (folder / "programs" / f"{page}.txt").write_text(program, "utf-8")
    write_table(folder / "composites.json", {name: composite_names(name) for name in cases.ALL})
    # Tracebacks would put the paths of the checkout into the file.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    exported = jax.export.export(jax.jit(exported_function))(X)
    (folder / "export.bin").write_bytes(exported.serialize(vjp_order=1))
    save_function(folder / "function.jprim")
    ops = {name: getattr(jprim, name) for name in jprim.list_ops()}
    (folder / "ops.pickle").write_bytes(pickle.dumps(ops))
    model = jprim.nnx.convert(flax_model())
    (folder / "model.pickle").write_bytes(pickle.dumps(model))
    checkpoint = flax.serialization.to_bytes(nnx.to_pure_dict(nnx.state(model)))
    (folder / "checkpoint.msgpack").write_bytes(checkpoint)


if __name__ == "__main__":
    main()
