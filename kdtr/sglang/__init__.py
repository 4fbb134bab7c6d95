"""Serves DDTree in SGLang: `--speculative-algorithm DDTREE`. See docs/sglang.md.

SGLang calls `register` in each of its processes. That only adds names: the kernels and the worker
are imported once a server asks for them.
"""

from importlib.metadata import version

SUPPORTED = "1.0."  # the worker relies on the private names that `private.py` lists


def register() -> None:
    if version("sglang").startswith(SUPPORTED):
        from kdtr.sglang.algorithm import register_names

        register_names()
