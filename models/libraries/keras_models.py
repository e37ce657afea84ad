"""Models of `keras.applications`, with random weights, on 8 images of 96 by 96."""

import os
from typing import Any

import jax

from models.libraries.model import CLASSES, Model, filled, integers, normal

os.environ["KERAS_BACKEND"] = "jax"
import keras

IMAGES = 8, 96, 96, 3


def _model(application: Any, is_smooth: bool) -> Model:
    # In this scope Keras does not run its initialisers.
    with keras.StatelessScope(initialize_variables=False):
        model = application(
            weights=None, input_shape=IMAGES[1:], classes=CLASSES, classifier_activation=None
        )

    def apply(params: Any, state: Any, images: Any, key: Any, training: bool) -> Any:
        return model.stateless_call(params, state, images, training=training)

    specs = [
        [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in group]
        for group in (model.trainable_variables, model.non_trainable_variables)
    ]
    return Model(apply, *filled(specs), normal(*IMAGES), integers(IMAGES[0]), is_smooth)


def resnet50() -> Model:
    return _model(keras.applications.ResNet50, is_smooth=False)


def mobilenet_v2() -> Model:
    return _model(keras.applications.MobileNetV2, is_smooth=False)


def efficientnet() -> Model:
    return _model(keras.applications.EfficientNetB0, is_smooth=True)


def convnext() -> Model:
    return _model(keras.applications.ConvNeXtTiny, is_smooth=True)
