import contextlib


def quiet(plan):
    return contextlib.nullcontext()
