"""MiniLM's sentence embeddings over HTTP, on the loopback address.

    python examples/service.py --weights tuned.safetensors
    curl localhost:8000/embed -d '{"texts": ["One sentence.", "Another."]}'
    curl -X POST localhost:8000/reload    # reads the weights again, as simcse.py writes them

The first run saves the frozen model. Later ones load that file, and take the compiled programs from
JAX's cache if JAX_COMPILATION_CACHE_DIR is set.
"""

import argparse
import asyncio
import json
from pathlib import Path
from typing import Any

import jax
import numpy as np
from aiohttp import web
from huggingface_hub import hf_hub_download
from safetensors import SafetensorError
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import jprim
from examples import minilm
from models import pretrained

# A text is padded to one of these numbers of tokens, or cut to the last.
LENGTHS = (16, 64, 256)
MOST_BYTES, MOST_TEXTS = 2**16, 32


def save_model(path: Path) -> None:
    weights, config, _ = minilm.load()
    frozen = jprim.freeze(lambda w, ids, is_token: minilm.embed(w, config, ids, is_token), weights)
    shape = jax.export.symbolic_shape("batch, length", constraints=["length <= 512"])
    frozen.save(path, jax.ShapeDtypeStruct(shape, np.int32), jax.ShapeDtypeStruct(shape, bool))


class Encoder:
    def __init__(self, model: Path) -> None:
        self.frozen = jprim.load(model)
        for length in LENGTHS:
            self.frozen.compile(np.zeros((1, length), np.int32), np.zeros((1, length), bool))
        self.tokenizer = Tokenizer.from_file(hf_hub_download(minilm.REPOSITORY, "tokenizer.json"))
        self.tokenizer.no_padding()
        self.tokenizer.enable_truncation(LENGTHS[-1])

    def embed(self, text: str) -> list[float]:
        tokens = self.tokenizer.encode(text).ids
        length = next(length for length in LENGTHS if length >= len(tokens))
        ids = np.pad(np.array(tokens, np.int32), (0, length - len(tokens)))
        # A request must never wait for a compile.
        with jax.no_tracing():
            vectors = self.frozen(ids[None], np.arange(length)[None] < len(tokens))
        return np.asarray(vectors)[0].tolist()

    def reload(self, path: Path) -> None:
        weights = pretrained.from_torch(load_file(path))["params"]
        weights.pop("pooler.dense", None)
        if not all(np.isfinite(x).all() for x in jax.tree.leaves(weights)):
            raise ValueError("some weights are not finite")
        self.frozen.update(weights)


def texts_in(body: bytes) -> list[str]:
    try:
        texts = json.loads(body)["texts"]
        # This refuses half of a surrogate pair, which JSON can spell.
        are_texts = isinstance(texts, list) and [str.encode(text) for text in texts]
    except (ValueError, TypeError, KeyError, RecursionError):
        are_texts = False
    if not are_texts or len(texts) > MOST_TEXTS:
        raise web.HTTPBadRequest(text=f'Send {{"texts": [...]}} with 1 to {MOST_TEXTS} strings.')
    return texts


def application(encoder: Encoder, weights: Path | None) -> web.Application:
    reloading = asyncio.Lock()

    async def embed(request: web.Request) -> Any:
        texts = texts_in(await request.read())
        vectors = await asyncio.to_thread(lambda: [encoder.embed(text) for text in texts])
        return web.json_response({"embeddings": vectors})

    async def reload(request: web.Request) -> Any:
        if weights is None:
            raise web.HTTPConflict(text="The service was started without --weights.")
        try:
            async with reloading:
                await asyncio.to_thread(encoder.reload, weights)
        except (OSError, KeyError, TypeError, ValueError, SafetensorError) as error:
            raise web.HTTPConflict(text=f"The old weights stay: {error}") from error
        return web.json_response({"reloaded": True})

    app = web.Application(client_max_size=MOST_BYTES)
    app.add_routes([web.post("/embed", embed), web.post("/reload", reload)])
    return app


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", type=Path, default=Path("build/minilm.jprim"))
    parser.add_argument("--weights", type=Path, help="read at the start, and by /reload")
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()
    try:
        if not options.model.exists():
            options.model.parent.mkdir(parents=True, exist_ok=True)
            save_model(options.model)
        encoder = Encoder(options.model)
        if options.weights:
            encoder.reload(options.weights)
        web.run_app(application(encoder, options.weights), host="127.0.0.1", port=options.port)
    except (OSError, ValueError, SafetensorError) as error:
        raise SystemExit(f"service.py: {error}") from error


if __name__ == "__main__":
    main()
