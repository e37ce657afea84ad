"""Unedited models of Keras, Hugging Face, Haiku and Equinox. They need the `libraries` extra."""

import importlib

from models.libraries.model import Model

# Each model's module, and its function there.
MODELS = {
    "Keras ResNet-50": ("keras_models", "resnet50"),
    "Keras MobileNetV2": ("keras_models", "mobilenet_v2"),
    "Keras EfficientNet-B0": ("keras_models", "efficientnet"),
    "Keras ConvNeXt-Tiny": ("keras_models", "convnext"),
    "Hugging Face BERT": ("transformers_models", "bert"),
    "Hugging Face GPT-2": ("transformers_models", "gpt2"),
    "Hugging Face DistilBERT": ("transformers_models", "distilbert"),
    "Hugging Face ViT": ("transformers_models", "vit"),
    "Hugging Face Llama": ("transformers_models", "llama"),
    "Haiku ResNet-18": ("haiku_models", "resnet18"),
    "Haiku MobileNetV1": ("haiku_models", "mobilenet_v1"),
    "Equinox MLP": ("equinox_models", "mlp"),
    "Equinox encoder": ("equinox_models", "encoder"),
}


def load(name: str) -> Model:
    module, function = MODELS[name]
    return getattr(importlib.import_module(f"{__name__}.{module}"), function)()
