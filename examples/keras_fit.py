"""Trains a small Keras network through jprim, to tell noise with a bright square from noise alone.

python examples/keras_fit.py
"""

import os

os.environ["KERAS_BACKEND"] = "jax"

import keras
import numpy as np

import jprim


def main() -> None:
    keras.utils.set_random_seed(0)
    rng = np.random.default_rng(0)
    images = rng.normal(size=(256, 16, 16, 1)).astype(np.float32)
    labels = rng.integers(2, size=256).astype(np.int32)
    images[labels == 1, 4:12, 4:12] += 2

    model = keras.Sequential(
        [
            keras.Input(images.shape[1:]),
            keras.layers.Conv2D(16, 3, activation="gelu"),
            keras.layers.MaxPooling2D(),
            keras.layers.Flatten(),
            keras.layers.Dense(2),
        ]
    )
    model = jprim.keras.convert(model)
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    losses = model.fit(images, labels, epochs=5, verbose=0).history["loss"]
    print(f"the loss fell from {losses[0]:.3f} to {losses[-1]:.3f}")


if __name__ == "__main__":
    main()
