"""What `explain` reports, as data."""

from jaxcompact._explain import choices_of


def backends_of(fn, *args, **kwargs):
    return {choice.backend for choice in choices_of(fn, *args, **kwargs)}


def primitives_of(fn, *args, **kwargs):
    return {c.primitive.removeprefix("jaxcompact_") for c in choices_of(fn, *args, **kwargs)}


def last_path(fn, *args, **kwargs):
    """The backend and the form of the last primitive."""
    *_, last = choices_of(fn, *args, **kwargs)
    return last.backend, last.form


def misses_of(fn, *args, **kwargs):
    """The reasons why calls miss the fastest path, as one text to look for a name in."""
    choices = choices_of(fn, *args, **kwargs)
    return "\n".join(miss.reason for choice in choices for miss in choice.misses)
