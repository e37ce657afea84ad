"""Models of `haiku.nets`, with random weights, on 8 images of 96 by 96."""

from typing import Any

import haiku as hk
import jax

from models.libraries.model import CLASSES, Model, filled, integers, normal


def _model(network: Any) -> Model:
    images = normal(8, 96, 96, 3)
    model = hk.transform_with_state(lambda x, training: network(num_classes=CLASSES)(x, training))
    variables = filled(jax.eval_shape(lambda: model.init(jax.random.key(0), images, True)))

    def apply(params: Any, state: Any, images: Any, key: Any, training: bool) -> Any:
        return model.apply(params, state, key, images, training)

    return Model(apply, *variables, images, integers(8), is_smooth=False)


def resnet18() -> Model:
    return _model(hk.nets.ResNet18)


def mobilenet_v1() -> Model:
    return _model(hk.nets.MobileNetV1)
