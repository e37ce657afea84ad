"""Flax models of transformers 4. BERT and GPT-2 have their published weights."""

from typing import Any

import jax
import numpy as np
import transformers

from models.libraries.model import CLASSES, Model, filled, integers, normal

TEXTS = [
    "A layer norm takes the mean and the variance of each row, and then scales and shifts it. " * 6,
    "The river was high after the rain, so we took the long road over the hill. " * 4,
]
SMALL = {"hidden_size": 384, "num_hidden_layers": 4, "num_attention_heads": 6}


def _model(model: Any, params: Any, inputs: dict[str, Any], labels: Any) -> Model:
    def apply(params: Any, state: None, inputs: Any, key: Any, training: bool) -> Any:
        return model(**inputs, params=params, dropout_rng=key, train=training).logits, None

    return Model(apply, params, None, inputs, labels)


def _pretrained(kind: Any, repository: str) -> Model:
    """It learns to repeat two texts, of which one is padded."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    options = {"padding": "max_length", "max_length": 128, "truncation": True}
    inputs = dict(tokenizer(TEXTS, **options, return_tensors="np"))
    model = kind.from_pretrained(repository)
    return _model(model, model.params, inputs, inputs["input_ids"])


def _random(kind: Any, config: Any, inputs: dict[str, Any], labels: Any) -> Model:
    model = kind(config, _do_init=False)
    shapes = jax.eval_shape(lambda: model.init_weights(model.key, model.input_shape))
    return _model(model, filled(shapes), inputs, labels)


def _tokens(batch: int, length: int) -> dict[str, Any]:
    mask = np.arange(length) < np.linspace(length / 2, length, batch)[:, None]
    return {"input_ids": integers(batch, length, below=8000), "attention_mask": np.int32(mask)}


def bert() -> Model:
    return _pretrained(transformers.FlaxBertForMaskedLM, "google-bert/bert-base-uncased")


def gpt2() -> Model:
    return _pretrained(transformers.FlaxGPT2LMHeadModel, "openai-community/gpt2")


def distilbert() -> Model:
    config = transformers.DistilBertConfig(8000, hidden_dim=1536, num_labels=CLASSES, **SMALL)
    kind = transformers.FlaxDistilBertForSequenceClassification
    return _random(kind, config, _tokens(8, 128), integers(8))._replace(is_smooth=False)


def vit() -> Model:
    config = transformers.ViTConfig(intermediate_size=1536, num_labels=CLASSES, **SMALL)
    inputs = {"pixel_values": normal(4, 3, 224, 224)}
    return _random(transformers.FlaxViTForImageClassification, config, inputs, integers(4))


def llama() -> Model:
    config = transformers.LlamaConfig(8000, intermediate_size=1024, num_key_value_heads=2, **SMALL)
    inputs = _tokens(2, 512)
    return _random(transformers.FlaxLlamaForCausalLM, config, inputs, inputs["input_ids"])
