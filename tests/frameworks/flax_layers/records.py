"""Calls of Flax's layers, and how to run each in both APIs, with and without jprim."""

import dataclasses
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jprim
from tests.optional import nnx

ROWS, IMAGES, SEQUENCES = (3, 2, 6), (2, 5, 4, 6), (2, 4, 6)
IDS = np.array([[0, 4, -1], [-5, 2, 2]], np.int32)
PADDING = np.float32([[1, 1, 0, 0], [1, 1, 1, 0]])
# Its last queries have every key masked.
PAIRS = PADDING[:, None, :, None] * PADDING[:, None, None, :]


@dataclasses.dataclass
class Use:
    """A layer by its linen name, an input or its shape, and the ops that must compute it."""

    layer: str
    x: object
    ops: str
    options: dict = dataclasses.field(default_factory=dict)
    call: dict = dataclasses.field(default_factory=dict)
    apis: tuple = ("linen", "nnx")

    def input(self, dtype=np.float32):
        if isinstance(self.x, tuple):
            return np.random.default_rng(1).normal(0.5, 1.5, self.x).astype(dtype)
        return self.x

    def called_with(self, **call):
        return dataclasses.replace(self, call=call)

    def only(self, api):
        return dataclasses.replace(self, apis=(api,))

    def updated(self, **options):
        return dataclasses.replace(self, options=self.options | options)

    def __str__(self):
        options = {**self.options, **self.call}
        shown = (f"{k}={v}" if len(str(v)) < 16 else k for k, v in options.items())
        return "-".join([self.layer, "x".join(map(str, self.input().shape)), *shown])


def _uses_of(layer, op, shape, **defaults):
    def use(x=shape, ops=op, **options):
        return Use(layer, x, ops, defaults | options)

    return use


dense = _uses_of("Dense", "linear", ROWS, features=4)
general = _uses_of("DenseGeneral", "linear", ROWS, features=(2, 3))
conv = _uses_of("Conv", "conv2d", IMAGES, features=6, kernel_size=(3, 2))
embed = _uses_of("Embed", "embedding", IDS, num_embeddings=5, features=3)
dropout = _uses_of("Dropout", "dropout", ROWS, rate=0.3, deterministic=False)
layer_norm = _uses_of("LayerNorm", "layer_norm", ROWS)
rms_norm = _uses_of("RMSNorm", "rms_norm", ROWS)
group_norm = _uses_of("GroupNorm", "group_norm", IMAGES, num_groups=2)
batch_norm = _uses_of("BatchNorm", "batch_norm", IMAGES, use_running_average=False)
attention = _uses_of(
    "MultiHeadAttention",
    "linear dot_product_attention",
    SEQUENCES,
    num_heads=2,
    deterministic=False,
    decode=False,
)


def _doubled(product):
    return lambda *args, **kwargs: 2 * product(*args, **kwargs)


COMMON = [
    dense(),
    conv(feature_group_count=6, strides=2),
    embed(),
    dropout(),
    layer_norm(),
    rms_norm(),
    group_norm(),
    batch_norm(),
    attention(dropout_rate=0.3).called_with(mask=PAIRS),
]
VARIANTS = [
    dense((6,), use_bias=False, precision="highest"),
    dense(np.arange(6).reshape(2, 3)),
    general(),
    general(axis=(-1, -2), features=4),
    conv(),
    conv(IMAGES[1:], padding="VALID", kernel_dilation=(2, 1), strides=None, use_bias=False),
    conv((2, *IMAGES), padding=[(2, 0), 1], feature_group_count=2),
    conv(mask=np.float32(np.arange(216).reshape(3, 2, 6, 6) % 3 > 0), padding=1),
    conv(SEQUENCES, "conv1d", kernel_size=3, padding="CAUSAL", kernel_dilation=2),
    conv((1, *IMAGES), "conv3d", kernel_size=(2, 2, 2)),
    embed(np.int8([0, 100]), num_embeddings=200),
    embed(np.uint8([1, 4])),
    embed(np.int32([1, 5, -6])),
    dropout(broadcast_dims=(-2,), rng_collection="noise"),
    dropout(broadcast_dims=(0, 1, 2), rate=0.05),
    dropout(deterministic=None).called_with(deterministic=False),
    dropout().called_with(rng=jax.random.key(5)).only("linen"),
    dropout().called_with(rngs=jax.random.key(5)).only("nnx"),
    layer_norm(epsilon=0.5, use_scale=False, use_fast_variance=False),
    layer_norm(reduction_axes=(2, 1), feature_axes=(-2, -1), use_bias=False),
    rms_norm(epsilon=0.5, reduction_axes=0, feature_axes=0),
    rms_norm(use_scale=False),
    group_norm(num_groups=None, group_size=2, epsilon=0.5, reduction_axes=(1, 2, 3)),
    group_norm((3, 6), use_bias=False),
    batch_norm(axis=1, momentum=0.6, epsilon=0.5, use_scale=False),
    batch_norm(use_running_average=True),
    batch_norm(use_running_average=None, use_bias=False).called_with(use_running_average=False),
    attention(qkv_features=4, out_features=5, use_bias=False),
    attention(dropout_rate=0.3, broadcast_dropout=False),
    attention(dropout_rate=0.3, deterministic=True).called_with(mask=PAIRS[:, :, :1] > 0),
    attention((4, 16), "linear dot_product_attention layer_norm", normalize_qk=True),
    attention((2, *SEQUENCES), dropout_rate=0.3),
    attention(force_fp32_for_softmax=True).only("linen"),
    attention(num_kv_heads=1, dropout_rate=0.3).called_with(is_causal=True).only("nnx"),
    attention().called_with(is_causal=True, mask=PAIRS).only("nnx"),
    # The projections are jprim's, and the attention between them is Flax's.
    attention(ops="linear").called_with(sow_weights=True),
    attention(ops="linear", attention_fn=lambda query, key, value, **_: query * key + value),
    attention(
        ops="linear",
        qk_attn_weights_einsum_cls=lambda: _doubled(jnp.einsum),
        attn_weights_value_einsum_cls=lambda: jnp.einsum,
    ).only("linen"),
]
LEFT_TO_FLAX = [
    dense(dot_general=_doubled(lax.dot_general)),
    dense(preferred_element_type=jnp.bfloat16).only("nnx"),
    general(dot_general_cls=lambda: _doubled(lax.dot_general)),
    general(axis=1),
    general(batch_dims=(0,)),
    conv(padding="CIRCULAR"),
    conv(padding="REFLECT"),
    conv(padding="SAME_LOWER"),
    conv(padding=[(-1, 0), (0, 0)]),
    conv(padding="VALID", kernel_size=(6, 2)),
    conv(padding=1, input_dilation=2),
    conv(conv_general_dilated=_doubled(lax.conv_general_dilated)),
    conv((1, 2, *IMAGES), kernel_size=(1, 1, 1, 1)),
    dataclasses.replace(conv(), layer="ConvLocal").only("linen"),
    embed(num_embeddings=1),
    dropout(rate=0.0),
    dropout(rate=1.0),
    dropout(deterministic=True),
    dropout(np.ones(3, np.complex64)),
    layer_norm().called_with(mask=np.arange(6) < 4),
    layer_norm(reduction_axes=(1, 2)),
    layer_norm(np.ones(ROWS, np.complex64)),
    layer_norm(force_float32_reductions=False).only("linen"),
    rms_norm(feature_axes=1),
    rms_norm().called_with(mask=np.arange(6) < 4),
    group_norm(reduction_axes=(2, 3)),
    group_norm().called_with(mask=np.arange(6) < 4),
    batch_norm().called_with(mask=np.arange(6) < 4),
    batch_norm((0, 6)),
    batch_norm(axis=(2, 3)).only("linen"),
]


def linen_layer(use):
    return getattr(nn, use.layer)(**use.options)


def nnx_layer(use):
    """The same layer in NNX, which is told the sizes that linen reads from the input."""
    options, shape = dict(use.options), use.input().shape
    axes = np.atleast_1d(options.get("feature_axes", options.get("axis", -1)))
    sizes = tuple(shape[axis] for axis in sorted(axes % len(shape)))
    if use.layer == "DenseGeneral":
        options["batch_axis"] = {axis: shape[axis] for axis in options.pop("batch_dims", ())}
        options |= {"in_features": sizes, "out_features": options.pop("features")}
    elif use.layer in ("Dense", "Conv"):
        options |= {"in_features": shape[-1], "out_features": options.pop("features")}
    elif use.layer == "MultiHeadAttention":
        options["in_features"] = shape[-1]
    elif use.layer.endswith("Norm"):
        options["num_features"] = int(np.prod(sizes))
    return getattr(nnx, use.layer.replace("Dense", "Linear"))(**options, rngs=nnx.Rngs(0))


def filled(abstract):
    """Values for a state. Flax's ones and zeros would hide a scale or a bias that is misused."""
    rng = np.random.default_rng(0)

    def fill(path, spec):
        if jnp.issubdtype(spec.dtype, jax.dtypes.prng_key):
            return jax.random.key(rng.integers(100))
        if not jnp.issubdtype(spec.dtype, jnp.floating):
            return jnp.zeros(spec.shape, spec.dtype)
        is_kernel = "kernel" in jax.tree_util.keystr(path)
        values = rng.normal(0, 0.4, spec.shape) if is_kernel else rng.uniform(0.5, 2, spec.shape)
        return values.astype(spec.dtype)

    return jax.tree.map_with_path(fill, abstract)


RNGS = {name: jax.random.key(i) for i, name in enumerate(("params", "dropout", "noise"))}


def linen_applies(model, **call):
    """`fn(params, state, x) -> (y, state)`, as Flax and as jprim compute it."""

    def apply(params, state, x):
        y, variables = model.apply({"params": params, **state}, x, **call, rngs=RNGS, mutable=True)
        return y, {name: value for name, value in variables.items() if name != "params"}

    return apply, nn.intercept_methods(jprim.linen.interceptor)(apply)


def linen_functions(model, x, **call):
    """`linen_applies`, and then their `params` and `state`."""
    state = filled(jax.eval_shape(lambda: model.init(RNGS, x, **call)))
    return *linen_applies(model, **call), state.pop("params", {}), state


def nnx_functions(build, **call):
    """Like `linen_functions`."""
    abstract = nnx.eval_shape(build)

    def apply(model, params, state, x):
        model = nnx.merge(nnx.graphdef(model), params, state, copy=True)
        return model(x, **call), nnx.state(model, nnx.Not(nnx.Param))

    flax, ours = (functools.partial(apply, m) for m in (abstract, jprim.nnx.convert(abstract)))
    return flax, ours, *filled(nnx.state(abstract, nnx.Param, ...))


def functions(api, use, x):
    if api == "linen":
        return linen_functions(linen_layer(use), x, **use.call)
    return nnx_functions(lambda: nnx_layer(use), **use.call)
