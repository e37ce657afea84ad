"""Trains a small CNN in several processes, with batch norm synchronised across them.

    python examples/data_parallel.py --processes 2

It starts the processes on this machine, and they meet on the loopback interface. Each holds a part
of every batch, and the losses are those of one process that holds all of it.
"""

import argparse
import multiprocessing
import socket
import sys
from multiprocessing import connection

import jax
import numpy as np
from jax import Array

import jprim

BATCH, SIDE, CHANNELS, CLASSES = 64, 16, 16, 4
LEARNING_RATE = 1.0

Arrays = dict[str, Array]


def initial_state() -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """The weights and the running statistics. The seed makes them the same in every process."""
    rng = np.random.default_rng(0)
    ones, zeros = np.ones(CHANNELS, np.float32), np.zeros(CHANNELS, np.float32)
    weights = {
        "conv": rng.standard_normal((3, 3, 1, CHANNELS), np.float32) / 3,
        "scale": ones,
        "bias": zeros,
        "head": rng.standard_normal((CHANNELS, CLASSES), np.float32) / 4,
    }
    return weights, {"mean": zeros, "variance": ones}


def stripes(step: int) -> tuple[np.ndarray, np.ndarray]:
    """A batch of noisy stripes, and their directions.

    It is sorted by direction, so no part of it has the statistics of the whole.
    """
    rng = np.random.default_rng([1, step])
    labels = np.sort(rng.integers(0, CLASSES, BATCH, np.int32))
    angles = (np.pi * labels / CLASSES)[:, None, None]
    rows, columns = np.mgrid[:SIDE, :SIDE]
    phases = rng.uniform(0, 2 * np.pi, angles.shape)
    images = np.sin(1.5 * (rows * np.cos(angles) + columns * np.sin(angles)) + phases)
    return np.float32(images + rng.normal(0, 0.5, images.shape))[..., None], labels


def loss_of(weights: Arrays, running: Arrays, images: Array, labels: Array) -> tuple[Array, Arrays]:
    """The loss of the whole batch, and the new running statistics, from one device's part."""
    x = jprim.conv2d(images, weights["conv"], padding="SAME")
    x, mean, variance = jprim.batch_norm(
        x,
        running["mean"],
        running["variance"],
        weights["scale"],
        weights["bias"],
        training=True,
        axis_name="data",
    )
    logits = jprim.linear(jprim.mean(jprim.relu(x), (1, 2)), weights["head"])
    loss = jax.lax.pmean(jprim.cross_entropy(logits, labels), "data")
    return loss, {"mean": mean, "variance": variance}


@jax.jit
@jax.shard_map(in_specs=(jax.P(), jax.P(), jax.P("data"), jax.P("data")), out_specs=jax.P())
def train_step(
    weights: Arrays, running: Arrays, images: Array, labels: Array
) -> tuple[Arrays, Arrays, Array]:
    # The weights are the same on every device, so JAX sums their gradients over the devices.
    (loss, running), grads = jax.value_and_grad(loss_of, has_aux=True)(
        weights, running, images, labels
    )
    return jax.tree.map(lambda w, g: w - LEARNING_RATE * g, weights, grads), running, loss


def train(steps: int) -> None:
    """Runs in every process, on the devices of all of them."""
    mesh = jax.make_mesh((jax.device_count(),), ("data",))
    whole, split = (jax.NamedSharding(mesh, spec) for spec in (jax.P(), jax.P("data")))
    weights, running = jax.make_array_from_process_local_data(whole, initial_state())
    for step in range(steps):
        part = [np.split(x, jax.process_count())[jax.process_index()] for x in stripes(step)]
        batch = jax.make_array_from_process_local_data(split, part)
        with jax.set_mesh(mesh):
            weights, running, loss = jax.block_until_ready(train_step(weights, running, *batch))
        if jax.process_index() == 0:
            variance = np.mean(np.asarray(running["variance"]))
            print(f"step {step:3}  loss {float(loss):.6f}  running variance {variance:.6f}")


def work(address: str, processes: int, index: int, steps: int) -> None:
    jax.config.update("jax_platforms", "cpu")
    # On a cluster that JAX knows, such as Slurm or a TPU pod, this call needs no arguments.
    jax.distributed.initialize(
        address,
        processes,
        index,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    train(steps)
    jax.distributed.shutdown()


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--processes", type=int, default=2, help="(default: 2)")
    parser.add_argument("--steps", type=int, default=30, help="(default: 30)")
    args = parser.parse_args()
    if args.processes < 1 or BATCH % args.processes:
        parser.error(f"--processes is {args.processes}, but must divide the batch of {BATCH}")

    # JAX's threads do not survive a fork.
    context, address = multiprocessing.get_context("spawn"), free_address()
    workers = {}
    for index in range(args.processes):
        worker = context.Process(target=work, args=(address, args.processes, index, args.steps))
        worker.start()
        workers[worker.sentinel] = worker
    while workers:
        worker = workers.pop(connection.wait(list(workers))[0])
        worker.join()
        if worker.exitcode:
            # JAX takes a request to terminate as notice of a preemption, and carries on.
            for other in workers.values():
                other.kill()
            sys.exit(f"a process failed with exit code {worker.exitcode}")


if __name__ == "__main__":
    main()
