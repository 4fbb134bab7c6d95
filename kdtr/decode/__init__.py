"""A small speculative decode loop for transformers models, made of kdtr's ops alone.

It runs the references for a model on the CPU, and the kernels for one on a GPU.
"""

from importlib.util import find_spec

if not (find_spec("torch") and find_spec("transformers")):
    raise ImportError("kdtr.decode needs torch and transformers: install kdtr's extra `models`")

from kdtr.checkpoints import load_draft_model, load_model
from kdtr.decode.dflash import DFlashDrafter
from kdtr.decode.loop import Drafter, Generated, generate
from kdtr.decode.recording import Recording

__all__ = [
    "DFlashDrafter",
    "Drafter",
    "Generated",
    "Recording",
    "generate",
    "load_draft_model",
    "load_model",
]
