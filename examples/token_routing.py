"""A mixture-of-experts layer in which each expert takes a limited number of tokens per group."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from timing import print_times

import jaxcompact

GROUPS, TOKENS, FEATURES, EXPERTS, CAPACITY = 16, 4096, 16, 32, 160


def assign_with_jaxcompact(chosen):
    """From (tokens, experts) flags: each expert's tokens, and each token's place in its queue."""
    queues = jax.vmap(functools.partial(jaxcompact.compact, size=CAPACITY), 1)(chosen)
    return queues.indices, jaxcompact.cumsum(chosen, axis=0, exclusive=True)


def assign_with_jnp(chosen):
    find = lambda flags: jnp.nonzero(flags, size=CAPACITY, fill_value=TOKENS)[0]
    return jax.vmap(find, 1)(chosen), jnp.cumsum(chosen, axis=0) - chosen.astype(int)


def layer(assign, tokens, router, experts):
    """One group's outputs, and how many tokens were dropped. Those pass through unchanged."""
    choice = jnp.argmax(tokens @ router, axis=1)
    queues, places = assign(jax.nn.one_hot(choice, EXPERTS, dtype=bool))
    inputs = tokens.at[queues].get(mode="fill", fill_value=0)
    outputs = jnp.tanh(inputs @ experts)
    place = jnp.take_along_axis(places, choice[:, None], axis=1)[:, 0]
    updates = outputs.at[choice, place].get(mode="fill", fill_value=0)
    return tokens + updates, jnp.sum(place >= CAPACITY)


def main():
    rng = np.random.default_rng(0)
    shapes = (GROUPS, TOKENS, FEATURES), (FEATURES, EXPERTS), (EXPERTS, FEATURES, FEATURES)
    args = [jnp.asarray(rng.standard_normal(shape, np.float32)) for shape in shapes]
    ours, theirs = (
        jax.jit(jax.vmap(functools.partial(layer, assign), (0, None, None)))
        for assign in (assign_with_jaxcompact, assign_with_jnp)
    )
    (outputs, dropped), (usual_outputs, usual_dropped) = ours(*args), theirs(*args)
    np.testing.assert_array_equal(dropped, usual_dropped)
    np.testing.assert_allclose(outputs, usual_outputs, atol=1e-5)
    print(f"{int(dropped.sum()):,} of {GROUPS * TOKENS:,} tokens dropped; outputs matched jnp's")
    print_times(ours, theirs, *args)


if __name__ == "__main__":
    main()
