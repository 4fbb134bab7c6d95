"""Attention's options and fp8 caches, by every route."""

import json
import shlex
import sys
from pathlib import Path

import pytest
from small_suite import ROOT

from kdtr import formats
from kdtr.fixtures.bundles import read_golden, write_goldens
from kdtr.fixtures.registry import OPS

EXAMPLES = ROOT / "examples" / "python"
CHOSEN = [
    op.generate(case, 0)
    for op in (OPS["verify_attn_mla"], OPS["verify_attn_gqa"])
    for case in op.cases()
    if case.name in ("all-options", "fp8-e5m2")
]
PORT = f"import runpy\nport = runpy.run_path({str(EXAMPLES / 'port.py')!r})\n"
GQA = "def verify_attn_gqa(window=None, v_dim=None, softcap=None, sinks=None, k_scale=1, v_scale=1,"


@pytest.fixture
def cases(cli):
    write_goldens(Path("goldens"), CHOSEN)

    def check(*arguments, status=0):
        cli("check", "goldens", *arguments, "--json", "report.json", status=status)
        return json.loads(Path("report.json").read_text())["cases"]

    return check


@pytest.mark.parametrize(
    "route",
    [
        ("--impl", str(EXAMPLES / "port.py")),
        ("--exec", shlex.join([sys.executable, str(EXAMPLES / "server.py")])),
    ],
    ids=["impl", "exec"],
)
def test_the_example_passes(cases, route):
    assert [case["grade"] for case in cases(*route)] == ["exact"] * 4


@pytest.mark.slow
def test_a_torch_port_gets_fp8_tensors(cases):
    pytest.importorskip("torch")
    Path("port.py").write_text(f"""{PORT}
KDTR_ARRAYS = "torch-cpu"
{GQA} **rest):
    assert str(rest["k_cache"].dtype).startswith("torch.float8_e")
    rest["sinks"] = sinks
    for name, each in rest.items():
        if hasattr(each, "numpy"):
            rest[name] = (each.float() if each.is_floating_point() else each).numpy()
    options = dict(window=window, v_dim=v_dim, softcap=softcap, k_scale=k_scale, v_scale=v_scale)
    return port["verify_attn_gqa"](**rest, **options)
""")
    found = cases("--impl", "port.py", "--op", "verify_attn_gqa")
    assert [case["grade"] for case in found] == ["exact"] * 2


def test_a_dropped_option_is_diagnosed(cases):
    Path("port.py").write_text(f"""{PORT}
{GQA} **rest):
    options = dict(window=window, v_dim=v_dim, softcap=softcap, k_scale=k_scale, v_scale=v_scale)
    return port["verify_attn_gqa"](**rest, **options)
""")
    (case,) = cases("--impl", "port.py", "--case", "*gqa/all-options", status=1)
    assert case["grade"] == "wrong"
    assert "ignores sinks" in json.dumps(case)


@pytest.mark.parametrize("extension", ["npz", "h5", "safetensors", "json"])
def test_a_file_keeps_the_caches_type(cli, extension):
    for golden in CHOSEN[2:]:
        formats.write(f"{golden.name}.{extension}", golden.inputs)
        made = cli("gen", "out", "--op", golden.op.name, "--from", f"{golden.name}.{extension}")
        again = read_golden(Path(made.stdout.removeprefix("wrote ").strip()))
        assert again.inputs["k_cache"].dtype == golden.inputs["k_cache"].dtype
        assert again.outputs["output"].tobytes() == golden.outputs["output"].tobytes()


def test_the_realistic_profile_clears_nan_from_an_fp8_cache():
    for golden in CHOSEN:
        nan = next(each for each in golden.op.unusual if "NaN" in each.about)
        assert nan.mend(golden.inputs).keys() >= {n for n in golden.inputs if n.endswith("cache")}
