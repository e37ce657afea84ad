"""Each layer, in both APIs, against Flax's own code."""

import inspect
import itertools

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jprim
from tests import harness
from tests.frameworks.flax_layers import records
from tests.frameworks.flax_layers.records import COMMON, LEFT_TO_FLAX, VARIANTS
from tests.optional import nnx

APIS = ("linen", "nnx")


def for_each(uses, thorough=()):
    marked = [(use, ()) for use in uses] + [(use, pytest.mark.thorough) for use in thorough]
    return pytest.mark.parametrize(
        ("api", "use"),
        [
            pytest.param(api, use, id=f"{api}-{use}", marks=marks)
            for use, marks in marked
            for api in use.apis
        ],
    )


def with_gradients(fn):
    def evaluate(params, state, x):
        def loss(params, x):
            y, new_state = fn(params, state, x)
            return harness.score([y]), (y, new_state)

        return jax.grad(loss, (0, 1) if harness.is_float(x) else 0, has_aux=True)(params, x)

    return evaluate


def without_keys(tree):
    is_key = lambda x: jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
    return jax.tree.map(lambda x: jax.random.key_data(x) if is_key(x) else x, tree)


def both(flax, ours, *args):
    """What each function returns, from one program. They must have the same types."""
    quickly = {"xla_backend_optimization_level": 0}
    program = jax.jit(lambda *a: without_keys((flax(*a), ours(*a))), compiler_options=quickly)
    wanted, got = program(*args)
    assert jax.tree.structure(got) == jax.tree.structure(wanted)
    chex.assert_trees_all_equal_shapes_and_dtypes(jax.tree.leaves(got), jax.tree.leaves(wanted))
    return got, wanted


def assert_same(flax, ours, *args):
    got, wanted = both(flax, ours, *args)
    for is_float, compare in (True, harness.assert_close_to_scale), (False, harness.assert_close):
        compare(
            *(
                [x for x in jax.tree.leaves(tree) if harness.is_float(x) == is_float]
                for tree in (got, wanted)
            )
        )


@for_each(COMMON, thorough=VARIANTS)
def test_results_and_state_are_flaxs(api, use):
    x = use.input()
    flax, ours, *variables = records.functions(api, use, x)
    assert set(harness.ops_in(ours, *variables, x)) == set(use.ops.split())
    assert not harness.ops_in(flax, *variables, x)
    assert_same(flax, ours, *variables, x)


@for_each([], thorough=COMMON)
def test_gradients_are_flaxs(api, use):
    x = use.input()
    flax, ours, *variables = records.functions(api, use, x)
    assert_same(with_gradients(flax), with_gradients(ours), *variables, x)


@for_each([records.batch_norm()])
def test_updated_statistics_have_flaxs_gradient(api, use):
    def gradients(fn):
        def total(params, state, x):
            return harness.score(jax.tree.leaves(fn(params, state, x)[1]))

        return jax.grad(total, (1, 2))

    x = use.input()
    flax, ours, *variables = records.functions(api, use, x)
    got, wanted = both(gradients(flax), gradients(ours), *variables, x)
    assert np.any(wanted[1]) == (api == "linen")
    harness.assert_close(got, wanted)


@for_each(LEFT_TO_FLAX)
def test_an_option_that_jprim_lacks_gives_flaxs_program(api, use):
    x = use.input()
    flax, ours, *variables = records.functions(api, use, x)
    programs = [jax.jit(lambda *a, fn=fn: fn(*a)).lower(*variables, x) for fn in (flax, ours)]
    assert programs[0].as_text() == programs[1].as_text()


FLOATS = (jnp.float32, jnp.bfloat16)
TYPED = [
    *COMMON,
    records.batch_norm(use_running_average=True),
    records.attention(force_fp32_for_softmax=True).only("linen"),
]


def typed(use, param_dtype, dtype):
    return use if use.layer == "Dropout" else use.updated(param_dtype=param_dtype, dtype=dtype)


@for_each([], thorough=TYPED)
def test_dtypes_are_flaxs(api, use):
    combinations = [*itertools.product(FLOATS, FLOATS, (None, *FLOATS))]
    combinations += [(jnp.float64, jnp.float32, None), (jnp.float16, jnp.bfloat16, None)]
    for x_dtype, param_dtype, dtype in combinations:
        with jax.enable_x64(x_dtype == jnp.float64):
            x = use.input(x_dtype)
            flax, ours, *variables = records.functions(api, typed(use, param_dtype, dtype), x)
            traced = [jax.make_jaxpr(fn)(*variables, x) for fn in (flax, ours)]
        assert traced[1].out_avals == traced[0].out_avals, (x_dtype, param_dtype, dtype)
        assert f"jprim.{use.ops.split()[-1]}" in harness.primitives_in(traced[1])


@for_each([], thorough=TYPED)
def test_bfloat16_results_are_within_flaxs_roundings(api, use):
    x = use.input()
    use = typed(use, jnp.float32, jnp.bfloat16)
    flax, ours, *variables = records.functions(api, use, x)
    got, wanted = both(lambda *a: flax(*a)[0], lambda *a: ours(*a)[0], *variables, x)
    # Flax rounds after each step, and attention has the most.
    roundings = 8 if use.layer == "MultiHeadAttention" else 2
    got, wanted = harness.as_float64([got, wanted])
    np.testing.assert_allclose(got, wanted, rtol=0, atol=roundings * 2**-8 * np.abs(wanted).max())


@pytest.mark.parametrize("api", APIS)
def test_bfloat16_dropout_has_flaxs_bits(api):
    use = records.dropout((500,), rate=0.1)
    x = use.input(jnp.bfloat16)
    flax, ours, *variables = records.functions(api, use, x)
    assert harness.ops_in(ours, *variables, x) == ["dropout"]
    np.testing.assert_array_equal(ours(*variables, x)[0], flax(*variables, x)[0])


@pytest.mark.parametrize("api", APIS)
def test_an_id_out_of_range_gives_nan_outside_jit_too(api):
    use = records.embed(np.int32([-1, 5]))
    flax, ours, *variables = records.functions(api, use, use.x)
    got = ours(*variables, use.x)[0]
    assert np.isnan(got[1]).all()
    np.testing.assert_array_equal(got, flax(*variables, use.x)[0])


@for_each(
    [records.batch_norm(axis_name="devices")],
    thorough=[
        records.batch_norm(ops="", axis_name="devices", axis_index_groups=[[0, 1], [2, 3]]),
        records.layer_norm(ops="", axis_name="devices"),
        records.group_norm(ops="", axis_name="devices"),
    ],
)
def test_statistics_across_devices(api, use):
    x = np.random.default_rng(0).standard_normal((4, *use.x), np.float32)
    mesh, split = jax.sharding.Mesh(jax.devices(), ("devices",)), jax.P("devices")

    def across(fn):
        def local(*variables_and_x):
            *variables, x = variables_and_x
            return jax.tree.map(lambda a: a[None], fn(*variables, x[0]))

        specs = {"in_specs": (jax.P(), jax.P(), split), "out_specs": split}
        return jax.shard_map(local, mesh=mesh, **specs, check_vma=False)

    # Without `axis_name` around it, linen's layer could not be initialized.
    if api == "linen":
        *_, params, state = records.functions(api, use.updated(axis_name=None), x[0])
        flax, ours = records.linen_applies(records.linen_layer(use))
    else:
        flax, ours, params, state = records.functions(api, use, x[0])
    assert set(harness.ops_in(across(ours), params, state, x)) == set(use.ops.split())
    assert_same(with_gradients(across(flax)), with_gradients(across(ours)), params, state, x)


@for_each([], thorough=COMMON)
def test_a_batch_with_an_explicit_sharding_keeps_it(api, use):
    x = use.input()[:2]
    flax, ours, *variables = records.functions(api, use, x)
    if api == "linen" and use.layer in ("Embed", "Dropout"):
        flax = jax.sharding.auto_axes(flax, out_sharding=(jax.P("batch"), {}))
    elif use.layer == "Embed":
        flax, ours, *variables = records.functions(
            api, use.called_with(out_sharding=jax.P("batch")), x
        )
    mesh = jax.make_mesh((2,), ("batch",), (jax.sharding.AxisType.Explicit,))
    with jax.set_mesh(mesh):
        x = jax.device_put(x, jax.P("batch"))
        assert use.ops.split()[-1] in harness.ops_in(ours, *variables, x)
        got, wanted = both(lambda *a: flax(*a)[0], lambda *a: ours(*a)[0], *variables, x)
    assert jax.typeof(got) == jax.typeof(wanted)
    harness.assert_close_to_scale(got, wanted)


@for_each(
    [
        records.dense(),
        records.general(),
        records.conv(),
        records.embed(),
        records.layer_norm(),
        records.group_norm(),
        records.batch_norm(),
    ]
)
def test_a_wrong_input_gets_flaxs_error(api, use):
    flax, ours, *variables = records.functions(api, use, use.input())
    wrong = np.ones((*use.input().shape[:-1], 8), np.float32)
    errors = []
    for fn in (flax, ours):
        with pytest.raises(Exception) as caught:
            jax.eval_shape(fn, *variables, wrong)
        errors.append((caught.type, str(caught.value)))
    assert errors[0] == errors[1]


@pytest.mark.parametrize("api", APIS)
def test_native_still_raises_where_a_kernel_does_not_fit(api):
    use = records.layer_norm(records.IMAGES, reduction_axes=(0, 2), feature_axes=(0, 2))
    _, ours, *variables = records.functions(api, use, use.input())
    with jprim.implementation("native"), pytest.raises(ValueError, match="the kernel cannot run"):
        ours(*variables, use.input())


# These are read when parameters are made, are applied by Flax's own code, or hold no choice.
NOT_FOR_JPRIM = {"parent", "name", "rngs", "keep_rngs", "promote_dtype", "param_dtype", "dtype"}
COMPUTED = {
    "Dense": "use_bias precision dot_general dot_general_cls preferred_element_type",
    "DenseGeneral": "use_bias precision dot_general dot_general_cls preferred_element_type "
    "axis batch_dims batch_axis",
    "Conv": "use_bias precision conv_general_dilated conv_general_dilated_cls mask kernel_size "
    "preferred_element_type strides padding input_dilation kernel_dilation feature_group_count",
    "Embed": "num_embeddings",
    "Dropout": "rate broadcast_dims deterministic rng_collection",
    "LayerNorm": "reduction_axes feature_axes",
    "RMSNorm": "reduction_axes feature_axes",
    "GroupNorm": "reduction_axes num_groups group_size",
    "BatchNorm": "use_running_average axis momentum",
}
EVERY_NORM = (
    "epsilon use_bias use_scale axis_name axis_index_groups use_fast_variance "
    "force_float32_reductions"
)


@pytest.mark.parametrize("layer", COMPUTED)
def test_flax_has_no_option_that_the_stand_ins_do_not_know(layer):
    known = NOT_FOR_JPRIM | {*COMPUTED[layer].split(), *EVERY_NORM.split() * ("Norm" in layer)}
    for layer_type in (getattr(nn, layer), getattr(nnx, layer.replace("Dense", "Linear"))):
        options = set(inspect.signature(layer_type.__init__).parameters) - known - {"self"}
        assert not {o for o in options if not o.endswith(("_init", "_metadata", "features"))}
