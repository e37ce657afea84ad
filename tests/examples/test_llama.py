"""The Llama example, with the real weights, against PyTorch."""

import sys

import jax
import numpy as np
import pytest

import jprim
from examples import llama
from models import pretrained
from models.networks import llama as network
from models.op_layers import OpLayers

pytestmark = [pytest.mark.torch, pytest.mark.thorough]

QUESTION = "Name three rivers in Europe, and a café on each."
TOKENS = 24


@pytest.fixture(scope="module")
def model():
    return llama.load()


@pytest.fixture(scope="module")
def pytorch():
    """PyTorch's prompt, its greedy answer, and its logits for both together."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(llama.REPOSITORY)
    chat = [{"role": "user", "content": QUESTION}]
    inputs = tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(llama.REPOSITORY, dtype=torch.float32)
    with torch.no_grad():
        ids = model.generate(**inputs, do_sample=False, max_new_tokens=TOKENS)
        logits = model(ids).logits.numpy()
    prompt = inputs["input_ids"][0].tolist()
    return prompt, ids[0, len(prompt) :].tolist(), logits


def test_logits_match_pytorch(model, pytorch):
    (weights, config, _), (prompt, answer, wanted) = model, pytorch
    size = pretrained.size_from(config, network.Size)

    @jax.jit
    def read(weights, ids, cache, start):
        net = OpLayers(jprim, weights)
        hidden, cache = network.decode(net, ids, size, cache, start)
        return network.logits(net, hidden, size), cache

    # The second half reads the first from the cache.
    half = wanted.shape[1] // 2
    ids = np.array([prompt + answer])
    first, cache = read(weights, ids[:, :half], network.empty_cache(size, 1, 2 * half), 0)
    second, _ = read(weights, ids[:, half : 2 * half], cache, half)
    wanted = wanted[:, : 2 * half]
    errors = np.abs(np.concatenate([first, second], 1) - wanted).max(-1)
    assert (errors / np.abs(wanted).max(-1)).max() < 1e-4


def test_greedy_tokens_match_pytorch(model, pytorch):
    (weights, config, tokenizer), (prompt, answer, _) = model, pytorch
    assert llama.tokenize(tokenizer, QUESTION) == prompt
    assert list(llama.generate(weights, config, prompt, TOKENS)) == answer


@pytest.fixture
def run_example(monkeypatch, model):
    def run(*args):
        monkeypatch.setattr(llama, "load", lambda: model)
        monkeypatch.setattr(sys, "argv", ["llama.py", *args])
        llama.main()

    return run


def test_the_command_line_answers_and_stops(run_example, capsys):
    run_example("What is the capital of France? Answer in one sentence.")
    answer = capsys.readouterr().out
    assert "Paris" in answer and answer.endswith(".\n") and "assistant" not in answer


def test_lengths_out_of_range_are_named(run_example, capsys):
    with pytest.raises(SystemExit, match="the model reads 8192 in all"):
        run_example("--max-tokens", "8192")
    with pytest.raises(SystemExit):
        run_example("--max-tokens", "0")
    assert "must be at least 1" in capsys.readouterr().err
