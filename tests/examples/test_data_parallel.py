"""Training in two processes gives the losses of one process that holds the whole batch."""

import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from examples import data_parallel

STEPS = 12


def in_plain_jax(parts=1):
    """Each step's loss and mean running variance, with the batch normalized in so many parts."""

    def loss_of(weights, images, labels):
        layout = ("NHWC", "HWIO", "NHWC")
        x = jax.lax.conv_general_dilated(
            images, weights["conv"], (1, 1), "SAME", None, None, layout
        )
        y = jax.nn.standardize(x.reshape(parts, -1, x.shape[-1]), 1).reshape(x.shape)
        logits = jax.nn.relu(y * weights["scale"] + weights["bias"]).mean((1, 2)) @ weights["head"]
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return losses.mean(), jnp.var(x, (0, 1, 2)).mean()

    evaluate = jax.jit(jax.value_and_grad(loss_of, has_aux=True))
    weights, running, history = data_parallel.initial_state()[0], 1.0, []
    for step in range(STEPS):
        (loss, variance), grads = evaluate(weights, *data_parallel.stripes(step))
        weights = jax.tree.map(lambda w, g: w - data_parallel.LEARNING_RATE * g, weights, grads)
        running = 0.9 * running + 0.1 * float(variance)
        history.append((float(loss), running))
    return np.array(history)


def run_example(*arguments):
    command = [sys.executable, data_parallel.__file__, *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.thorough
def test_two_processes_give_the_loss_of_one():
    result = run_example("--processes=2", f"--steps={STEPS}")
    assert result.returncode == 0, result.stderr
    history = np.float64(re.findall(r"loss (\S+) +running variance (\S+)", result.stdout))
    np.testing.assert_allclose(history, in_plain_jax(), rtol=2e-5)
    assert history[-1, 0] < 0.7 * history[0, 0]
    # The data tell a synchronised batch norm from one that is not.
    assert abs(in_plain_jax(parts=2)[-1, 0] - history[-1, 0]) > 0.05


def test_a_batch_that_cannot_be_shared_out(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["data_parallel.py", "--processes=3"])
    with pytest.raises(SystemExit):
        data_parallel.main()
    assert "--processes is 3, but must divide the batch of 64" in capsys.readouterr().err
