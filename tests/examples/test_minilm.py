"""The MiniLM example, with the real weights."""

import sys

import jax
import numpy as np
import pytest

from examples import minilm, simcse
from tests import harness

SENTENCES = [
    "A primitive stays whole under every transformation.",
    "Short.",
    "Ça marche aussi avec des accents, et avec une phrase nettement plus longue que les autres.",
]


@pytest.mark.slow
@pytest.mark.torch
def test_embeddings_match_pytorch():
    import torch
    import transformers

    weights, config, tokenizer = minilm.load()
    batch = minilm.tokenize(tokenizer, SENTENCES, 40)
    ours, kernels = harness.run(lambda w: minilm.embed(w, config, *batch), weights)
    assert {"layer_norm", "linear", "dot_product_attention", "gelu_exact"} <= kernels

    their_tokenizer = transformers.AutoTokenizer.from_pretrained(minilm.REPOSITORY)
    inputs = their_tokenizer(SENTENCES, padding=True, return_tensors="pt")
    with torch.no_grad():
        hidden = transformers.AutoModel.from_pretrained(minilm.REPOSITORY).eval()(**inputs)[0]
    pooled = (hidden * inputs["attention_mask"][..., None]).sum(1)
    np.testing.assert_allclose(ours, torch.nn.functional.normalize(pooled), atol=1e-4, rtol=0)


def run_example(monkeypatch, *args):
    monkeypatch.setattr(sys, "argv", ["simcse.py", *map(str, args)])
    simcse.main()


@pytest.mark.thorough
def test_the_loss_falls_and_the_weights_are_saved(monkeypatch, capsys, tmp_path):
    from safetensors.numpy import load_file

    text, output = tmp_path / "text.txt", tmp_path / "tuned.safetensors"
    # Sentences this alike are hard for the pretrained model to tell apart.
    text.write_text(" ".join(f"The parcel is on shelf {n}." for n in range(100, 108)))
    options = ["--steps", 8, "--batch-size", 8, "--length", 10, "--output", output]
    run_example(monkeypatch, text, *options)
    lines = capsys.readouterr().out.splitlines()
    before, after = (float(line.split()[-1]) for line in lines if "fixed batches" in line)
    assert after < before / 2

    name = "encoder.layer.0.intermediate.dense"
    before = jax.device_get(minilm.load()[0][name]["kernel"])
    change = load_file(output)[f"{name}.weight"].T - before
    assert 0 < np.abs(change).max() < 1e-3


@pytest.mark.parametrize(
    "encoding, newline", [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-8", "\r")]
)
def test_text_files_as_people_save_them(tmp_path, encoding, newline):
    path = tmp_path / "text.txt"
    path.write_text("Déjà vu.  It works!\n\nno stop here \nDéjà vu.\n", encoding, newline=newline)
    assert simcse.read_sentences(path) == ["Déjà vu.", "It works!", "no stop here"]


@pytest.mark.parametrize(
    "content, message",
    [
        (None, "cannot read"),
        ("Déjà vu.".encode("cp1252"), "not UTF-8"),
        ("Plain.".encode("utf-16-le"), "not UTF-8"),
        (b"One. Two.", "2 distinct sentences"),
    ],
)
def test_unusable_text_is_named(monkeypatch, tmp_path, content, message):
    path = tmp_path / "text.txt"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        run_example(monkeypatch, path)


def test_the_default_text_is_prose():
    sentences = simcse.python_reference()
    assert len(sentences) > 500 and all(sentence.endswith(".") for sentence in sentences)
