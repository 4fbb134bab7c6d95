"""What happens where transformers is not installed."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from model_extra import ADVICE

HIDE = "import sys; sys.modules['transformers'] = None; "


def python(program, **variables):
    command, root = [sys.executable, "-c", HIDE + program], Path(__file__).parents[2]
    environment = os.environ | variables
    return subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)


def test_the_import_names_the_extra():
    assert "install kdtr's extra `models`" in python("import kdtr.decode").stderr


@pytest.mark.parametrize(("required", "summary"), [("", "Deselected 1 file"), ("1", "1 error")])
def test_the_model_tests_are_left_out_visibly_unless_they_are_required(required, summary):
    program = "import pytest; pytest.main(['tests/decode/test_smollm2.py'])"
    output = python(program, KDTR_REQUIRE_MODELS=required).stdout
    assert ADVICE in output
    assert summary in output
