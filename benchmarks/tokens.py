"""SmolLM2-135M under `freeze`: its speed against llama.cpp, and what narrow weights cost."""

import argparse
import functools
import gc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jprim
from benchmarks import checks, machine, timing
from benchmarks.suites import Row, Rows
from examples import llama, minilm, simcse
from models import plain_ops, pretrained
from models.networks import llama as network
from models.op_layers import OpLayers

PROMPT, ANSWER, CAPACITY = 128, 16, 1024
# jprim's types of weights and of arithmetic, and llama.cpp's type of the same size.
TYPES = {
    ("float32", None): "F32",
    ("bfloat16", None): "F16",
    ("int8", None): "Q8_0",
    ("int8", "int8"): "Q8_0",
    ("int4", "int8"): "Q4_0",
}
# How far apart the two engines' logits may be. llama.cpp keeps its cache in float16, and rounds
# a layer's input to the type of its weights. With 4 bits, each rounds the weights its own way.
TOLERANCE = {"float32": 0.01, "bfloat16": 0.01, "int8": 0.15, "int4": 0.9}
_GGUF_NAMES = {
    "embed_tokens": "token_embd",
    "layers.": "blk.",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_": "attn_output_",
    "self_attn.": "attn_",
    "mlp.": "ffn_",
    "_proj": "",
}


def _gguf(variables: Any, size: network.Size, kind: str) -> Path:
    """The same weights for llama.cpp, which is given token ids and so needs no tokenizer."""
    import gguf

    if (path := timing.CACHE / f"smollm2-{kind}.gguf").exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(partial := path.with_suffix(".partial"), "llama")
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(size.vocab_size)
    writer.add_context_length(8192)
    writer.add_embedding_length(size.hidden_size)
    writer.add_block_count(size.num_hidden_layers)
    writer.add_feed_forward_length(size.intermediate_size)
    writer.add_head_count(size.num_attention_heads)
    writer.add_head_count_kv(size.num_key_value_heads)
    writer.add_layer_norm_rms_eps(size.rms_norm_eps)
    writer.add_rope_freq_base(size.rope_theta)
    half = size.hidden_size // size.num_attention_heads // 2
    for name, array in pretrained.to_torch(jax.device_get(variables["params"])).items():
        name = "output_norm.weight" if name == "norm.weight" else name
        name = functools.reduce(lambda name, pair: name.replace(*pair), _GGUF_NAMES.items(), name)
        if name.endswith(("attn_q.weight", "attn_k.weight")):
            # llama.cpp rotates neighbouring features together, and not the two halves of a head.
            array = array.reshape(-1, 2, half, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
        stored = gguf.GGMLQuantizationType[kind if array.ndim == 2 else "F32"]
        writer.add_tensor(name, gguf.quantize(array, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return partial.replace(path)


# Reads token ids that follow so many cached ones, and gives the logits of the next.
Reader = Callable[[np.ndarray, int], np.ndarray]


def _llama_cpp(file: Path, flash_attention: bool) -> Reader:
    import llama_cpp

    threads = {"n_threads": machine.CORES, "n_threads_batch": machine.CORES}
    engine = llama_cpp.Llama(
        str(file), n_ctx=CAPACITY, flash_attn=flash_attention, verbose=False, **threads
    )

    def read(ids: np.ndarray, start: int) -> np.ndarray:
        engine.n_tokens = start
        engine.eval(ids.tolist())
        logits = llama_cpp.llama_get_logits_ith(engine.ctx, -1)
        return np.ctypeslib.as_array(logits, (engine.n_vocab(),))

    return read


def _frozen(variables: Any, size: network.Size, weights: str, compute: str | None) -> Reader:
    def step(variables: Any, ids: Any, cache: Any, start: Any) -> Any:
        net = OpLayers(plain_ops, variables)
        hidden, cache = network.decode(net, ids[None], size, cache, start)
        return network.logits(net, hidden[:, -1], size)[0], cache

    frozen = jprim.freeze(step, variables, **_narrowed(weights, compute), donate_argnums=1)
    cache = network.empty_cache(size, 1, CAPACITY)

    def read(ids: np.ndarray, start: int) -> np.ndarray:
        nonlocal cache
        logits, cache = frozen(ids, cache, start)
        return np.asarray(logits)

    return read


def _narrowed(weights: str, compute: str | None) -> dict[str, Any]:
    return {"weights": None if weights == "float32" else weights, "compute": compute}


def _title(weights: str, compute: str | None) -> str:
    return weights + f", compute {compute}" * bool(compute)


@functools.cache
def _smollm2() -> tuple[Any, network.Size, np.ndarray]:
    """Its variables and size, and the prose of Python's language reference as its token ids."""
    variables, config, tokenizer = llama.load()
    ids = np.int32(tokenizer.encode(" ".join(simcse.python_reference())).ids)
    return variables, pretrained.size_from(config, network.Size), ids


def rows(options: argparse.Namespace) -> Rows:
    variables, size, ids = _smollm2()

    def prompt(read: Reader) -> np.ndarray:
        return read(ids[:PROMPT], 0)

    def answer(read: Reader) -> np.ndarray:
        return [read(ids[at : at + 1], at) for at in range(PROMPT, PROMPT + ANSWER)][-1]

    def measure(weights: str, compute: str | None) -> Row:
        file = _gguf(variables, size, TYPES[weights, compute])
        ours = _frozen(variables, size, weights, compute)
        peers = {"llama.cpp": _llama_cpp(file, False), "llama.cpp, flash": _llama_cpp(file, True)}
        found = {}
        for part in (prompt, answer):
            for name, read in peers.items():
                checks.check_distance(name, part(ours), part(read), TOLERANCE[weights])
            calls = {
                x: functools.partial(part, read) for x, read in ({"jprim": ours} | peers).items()
            }
            found[part] = timing.race(calls, options.rounds)
        token = {name: timing.rounded(seconds / ANSWER) for name, seconds in found[answer].items()}
        return {"seconds": token, "prompt": found[prompt]}

    for types, kind in TYPES.items():
        yield f"{_title(*types)}; {kind}", functools.partial(measure, *types)


def _held_bytes() -> int:
    gc.collect()
    # A frozen function's array may share its memory with the caller's.
    return sum({x.unsafe_buffer_pointer(): x.nbytes for x in jax.live_arrays()}.values())


def narrow_weights(options: argparse.Namespace) -> Rows:
    (variables, size, ids), (encoder, encoder_size, words) = _smollm2(), minilm.load()
    texts = ids[: 4 * 512].reshape(4, 1, 512)
    batch = minilm.tokenize(words, simcse.python_reference()[:64], 48)

    def loss(variables: Any, ids: Any) -> Any:
        logits = network.llama(OpLayers(plain_ops, variables), ids[:, :-1], size)
        return plain_ops.cross_entropy(logits, ids[:, 1:])

    def embed(weights: Any, *batch: Any) -> Any:
        return minilm.embed(weights, encoder_size, *batch, ops=plain_ops)

    def frozen(fn: Any, tree: Any, types: Any, *batches: Any) -> tuple[list[np.ndarray], float]:
        """The results, and what is held once the caller's copy is gone, over the weights' bytes."""
        before, count = _held_bytes(), sum(x.size for x in jax.tree.leaves(tree))
        predict = jprim.freeze(fn, jax.tree.map(jnp.copy, tree), **_narrowed(*types))
        results = [np.array(predict(*batch)) for batch in batches]
        return results, (_held_bytes() - before) / (count * jax.dtypes.itemsize_bits(types[0]) / 8)

    def measure(*types: Any) -> Row:
        losses, decoder_holds = frozen(loss, variables, types, *zip(texts))
        (vectors,), encoder_holds = frozen(embed, encoder, types, batch)
        cosines = (vectors * np.asarray(jax.jit(embed)(encoder, *batch))).sum(-1)
        return {
            "SmolLM2's perplexity": f"{np.exp(np.mean(losses)):.3f}",
            "MiniLM's least cosine": f"{cosines.min():.5f}",
            "SmolLM2 holds": f"{decoder_holds:.2f}x",
            "MiniLM holds": f"{encoder_holds:.2f}x",
        }

    def as_llama_cpp_rounds(kind: str) -> Row:
        import gguf

        def rounded(path: Any, x: Any) -> Any:
            # Its groups lie along a layer's inputs.
            turn = np.transpose if path[-1].key == "kernel" else np.asarray
            stored = gguf.GGMLQuantizationType[kind]
            return (
                turn(gguf.dequantize(gguf.quantize(turn(x), stored), stored)) if x.ndim == 2 else x
            )

        weights = jax.device_put(jax.tree.map_with_path(rounded, jax.device_get(variables)))
        losses = [jax.jit(loss)(weights, text) for text in texts]
        return {"SmolLM2's perplexity": f"{np.exp(np.mean(losses)):.3f}"}

    yield from ((_title(*types), functools.partial(measure, *types)) for types in TYPES)
    for kind in "Q8_0", "Q4_0":
        yield f"llama.cpp's {kind} weights", functools.partial(as_llama_cpp_rounds, kind)
