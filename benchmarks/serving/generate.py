"""Hugging Face's Flax GPT-2 `generate`, unedited. It needs the `libraries` extra."""

import functools
from typing import Any

import jax
import numpy as np
import transformers

import jprim
from benchmarks import timing
from benchmarks.serving import reading

TOKENS = 32


def run(rounds: int, pattern: str) -> None:
    model = transformers.FlaxGPT2LMHeadModel.from_pretrained("openai-community/gpt2")
    count = sum(x.size for x in jax.tree.leaves(model.params))
    # One token of prompt, so that every token costs the same.
    ids, params = np.array([[464]], np.int32), jax.device_put(model.params)

    def generate(params: Any, ids: Any) -> Any:
        options = {"max_new_tokens": TOKENS, "do_sample": False, "pad_token_id": 0}
        return model.generate(ids, params=params, **options).sequences

    def frozen(weights: Any) -> Any:
        predict = jprim.freeze(generate, params, weights=weights)
        return lambda: jax.block_until_ready(predict(ids))

    programs = {
        "plain JAX": (functools.partial(timing.compiled_call, generate, params, ids), 4),
        "recompose": (
            functools.partial(timing.compiled_call, jprim.recompose(generate), params, ids),
            4,
        ),
        "freeze": (functools.partial(frozen, None), 4),
        "freeze, bfloat16": (functools.partial(frozen, "bfloat16"), 2),
        "freeze, int8": (functools.partial(frozen, "int8"), 1),
    }
    calls = {name: make() for name, (make, _) in programs.items()}
    for name in ("recompose", "freeze"):
        np.testing.assert_array_equal(calls[name](), calls["plain JAX"](), name)
    seconds = timing.race(calls | reading.readers(4 * count), min(rounds, 3))
    rows = (
        [
            name,
            timing.milliseconds(seconds[name] / TOKENS),
            timing.ratio(seconds["plain JAX"], seconds[name]),
            timing.ratio(seconds[name] / TOKENS, reading.fastest(seconds) * width / 4),
        ]
        for name, (_, width) in programs.items()
    )
    timing.print_table(
        "GPT-2 generate", ["run by", "ms a token", "over plain JAX", "in reads"], rows
    )
