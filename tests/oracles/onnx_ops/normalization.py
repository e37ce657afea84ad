import jax.numpy as jnp

import jprim


def axes_from(x, axis):
    return tuple(range(axis % x.ndim, x.ndim))


def layer_normalization(x, scale, bias=None, *, axis=-1, epsilon=1e-5):
    axes = axes_from(x, axis)
    y, mean, variance = jprim.layer_norm(
        x, scale, bias, axis=axes, epsilon=epsilon, return_stats=True
    )
    return y, jnp.expand_dims(mean, axes), jnp.expand_dims(jprim.rsqrt(variance + epsilon), axes)


def rms_normalization(x, scale, *, axis=-1, epsilon=1e-5):
    return jprim.rms_norm(x, scale, axis=axes_from(x, axis), epsilon=epsilon)


def batch_normalization(x, scale, bias, mean, variance, *, training_mode=0, **options):
    return jprim.batch_norm(
        x, mean, variance, scale, bias, training=bool(training_mode), channel_axis=1, **options
    )


def instance_normalization(x, scale, bias, **options):
    return jprim.instance_norm(x, scale, bias, channel_axis=1, **options)


def group_normalization(x, scale, bias, *, num_groups, **options):
    return jprim.group_norm(x, num_groups, scale, bias, channel_axis=1, **options)


NODES = {
    "LayerNormalization": layer_normalization,
    "RMSNormalization": rms_normalization,
    "BatchNormalization": batch_normalization,
    "InstanceNormalization": instance_normalization,
    "GroupNormalization": group_normalization,
}
