import re
import subprocess
import sys

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.hardware]


def test_the_engine_example_runs(torch, pytestconfig):
    readme = (pytestconfig.rootpath / "README.md").read_text()
    (example,) = (b for b in re.findall(r"```python\n(.*?)```", readme, re.S) if "DecodeStep" in b)
    program = example + "assert (prefix_len.cpu() >= torch.tensor([110, 17], device='cpu')).all()"
    subprocess.run([sys.executable, "-c", program], cwd=pytestconfig.rootpath, check=True)
