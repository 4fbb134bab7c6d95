"""Results as people save them: without padding, or with a mistake that needs a hint."""

import json

import numpy as np
import pytest
from checking import run_case
from click.testing import CliRunner
from small_suite import build_golden
from standard_goldens import goldens

from kdtr import formats
from kdtr.check.targets.saved import SavedOutputs
from kdtr.cli import main
from kdtr.fixtures.bundles import write_goldens
from kdtr.spec.masks import unpack_mask

RAGGED = build_golden(budget=40, min_score=np.float32(-1))


def graded(folder, golden, entries, extension=".npz"):
    path = folder / f"{golden.id}{extension}"
    path.parent.mkdir(exist_ok=True)
    if extension == ".json":
        path.write_text(json.dumps(entries, default=np.ndarray.tolist))
    else:
        formats.write(path, entries)
    return run_case(SavedOutputs(folder), golden)


def unpadded(mask_type=None):
    counts = RAGGED.outputs["num_nodes"]
    assert len(set(counts)) > 1
    out = {
        name: [row[:n] for row, n in zip(array, counts, strict=True)] if array.ndim > 1 else array
        for name, array in RAGGED.outputs.items()
    }
    if mask_type:
        masks = (unpack_mask(rows[:, :1], len(rows)) for rows in out["visibility"])
        out["visibility"] = [mask.astype(mask_type) for mask in masks]
    return out


@pytest.mark.parametrize("mask_type", [None, bool, int])
def test_ragged_json_is_judged_and_shown(tmp_path, mask_type):
    assert graded(tmp_path, RAGGED, unpadded(mask_type), ".json").grade == "exact"
    (golden,) = write_goldens(tmp_path / "golden", [RAGGED])
    shown = CliRunner().invoke(
        main, ["show", str(golden), "--actual", str(tmp_path / f"{RAGGED.id}.json")]
    )
    assert shown.exit_code == 0, shown.output
    assert "cannot hold" not in shown.output


def test_ragged_json_needs_a_row_for_each_request(tmp_path):
    result = graded(tmp_path, RAGGED, unpadded() | {"tokens": [[1], [1, 2], []]}, ".json")
    assert (result.grade, result.detail) == ("error", "tokens has 3 rows, but should have 2")


@pytest.mark.parametrize("extension", [".npz", ".json"])
def test_a_narrow_array_may_leave_out_only_padding(tmp_path, extension):
    def cut(width):
        out = {name: a[:, :width] if a.ndim > 1 else a for name, a in RAGGED.outputs.items()}
        return graded(tmp_path, RAGGED, out, extension)

    most = RAGGED.outputs["num_nodes"].max()
    assert cut(most).grade == "exact"
    assert "is missing or NaN, but is not padding" in cut(most - 1).detail


@pytest.mark.parametrize("dtype", [np.uint16, np.int16])
@pytest.mark.parametrize("width", [None, 4])
def test_bits_are_refused_with_a_hint(tmp_path, dtype, width):
    golden = goldens("verify_attn_gqa")["tiny-bfloat16"]
    result = graded(tmp_path, golden, {"output": golden.outputs["output"].view(dtype)[:, :width]})
    assert result.grade == "error"
    assert "the bits of bfloat16" in result.detail


def test_short_scores_get_advice_and_wrong_ones_none(tmp_path):
    golden = goldens("tree_build")["default"]
    short = np.vectorize(lambda score: float(f"{score:g}"))(golden.outputs["scores"])
    result = graded(tmp_path, golden, golden.outputs | {"scores": short})
    assert result.grade == "wrong"
    assert "the tolerance" in result.detail
    assert "leave scores out" in result.detail
    assert "tolerance" not in graded(tmp_path, golden, golden.outputs | {"scores": -short}).detail


@pytest.mark.parametrize("entry", ["arr_0", "results/tokens"])
def test_other_names_are_listed_with_their_file(tmp_path, entry):
    detail = graded(tmp_path, RAGGED, {entry: RAGGED.outputs["tokens"]}, ".h5").detail
    assert f"small.h5 has no num_nodes, tokens, parents (its entries are: {entry})" in detail
