"""The spirals ensemble in JAX, with `jit`, `vmap` and `scan`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.peers.spirals import LABELS, POINTS
from benchmarks.timing import Contender, per_step


def fastest(members: int, blocks: Sequence[int], steps: int) -> Contender:
    """Seconds per member and step, at the best of some block sizes."""
    jax.config.update("jax_platforms", "cpu")
    points, targets = jnp.array(POINTS.numpy()), jax.nn.one_hot(LABELS.numpy(), 2)

    def loss(weights: Any) -> Any:
        w1, b1, w2, b2 = weights
        return -(jax.nn.log_softmax(jax.nn.relu(points @ w1 + b1) @ w2 + b2) * targets).sum(-1).mean()

    def step(weights: Any, _: None) -> Any:
        return jax.tree.map(lambda w, g: w - 0.2 * g, weights, jax.vmap(jax.grad(loss))(weights)), None

    train = jax.jit(lambda weights: jax.lax.scan(step, weights, length=steps)[0])

    def in_blocks_of(size: int) -> Contender:
        shapes = [(2, 32), (32,), (32, 2), (2,)]
        weights = [0.3 * jax.random.normal(jax.random.key(n), (size, *shape)) for n, shape in enumerate(shapes)]
        return per_step(lambda: jax.block_until_ready([train(weights) for _ in range(members // size)]), 1)

    timers = [in_blocks_of(size) for size in blocks]
    return lambda: min(timer() for timer in timers) / steps / members
