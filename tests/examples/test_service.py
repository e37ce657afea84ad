"""The HTTP service, with the real weights, on a loopback port of its own."""

import asyncio

import jax
import numpy as np
import pytest
from aiohttp.test_utils import TestClient as Client
from aiohttp.test_utils import TestServer as Server

from examples import minilm, service
from models import plain_ops

pytestmark = pytest.mark.slow

TEXTS = ["Short.", "Ça marche aussi avec une phrase nettement plus longue que la première, non ?"]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    service.save_model(path := tmp_path_factory.mktemp("service") / "minilm.jprim")
    return service.Encoder(path)


def serve(encoder, weights, scenario):
    async def run():
        async with Client(Server(service.application(encoder, weights))) as client:
            await scenario(client)

    asyncio.run(run())


def test_answers_under_load_come_from_the_old_weights_or_the_new(encoder, tmp_path):
    old, config, tokenizer = minilm.load()
    versions, path = [old, jax.tree.map(lambda x: x * 1.05, old)], tmp_path / "weights"
    batch = minilm.tokenize(tokenizer, TEXTS, 40)
    plain = jax.jit(lambda w: minilm.embed(w, config, *batch, ops=plain_ops))
    wanted, seen = [np.array(plain(w)) for w in versions], []

    async def version_of(client, place):
        response = await client.post("/embed", json={"texts": [TEXTS[place]]})
        (vector,) = (await response.json())["embeddings"]
        (version,) = [i for i in (0, 1) if np.allclose(vector, wanted[i][place], 0, 1e-4)]
        return version

    async def scenario(client):
        done = asyncio.Event()

        async def ask(place):
            while not done.is_set():
                seen.append(await version_of(client, place))

        async with asyncio.TaskGroup() as group:
            for place in 0, 1, 0, 1:
                group.create_task(ask(place))
            for version in 1, 0, 1:
                await asyncio.to_thread(minilm.save, versions[version], path)
                assert (await client.post("/reload")).status == 200
                assert await version_of(client, 0) == version
            done.set()
        path.write_bytes(path.read_bytes()[:1000])
        response = await client.post("/reload")
        assert response.status == 409 and "The old weights stay" in await response.text()
        assert await version_of(client, 1) == 1

    serve(encoder, path, scenario)
    assert set(seen) == {0, 1}


def test_bad_and_large_requests_are_refused(encoder):
    async def scenario(client):
        bodies = [b"", b"\xff", b"[]", b'{"texts": "one"}', b'{"texts": [1]}', b'{"texts": []}']
        bodies += [b'{"texts": ["\\ud800"]}', b"[" * 60_000]
        for body in bodies:
            assert (await client.post("/embed", data=body)).status == 400, body
        assert (await client.post("/embed", json={"texts": ["a"] * 33})).status == 400
        assert (await client.post("/embed", json={"texts": ["a" * 2**16]})).status == 413
        assert (await client.post("/reload")).status == 409
        response = await client.post("/embed", json={"texts": ["", "word " * 5000]})
        vectors = (await response.json())["embeddings"]
        np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), [1, 1], 1e-5)

    serve(encoder, None, scenario)
