import pytest
from families import families_of_test


@pytest.mark.parametrize(
    ("test_id", "families"),
    [
        ("tests/reference/test_attention.py::test_edges", {"attention"}),
        ("tests/fixtures/test_logits_cache_judges.py::test_ties", {"logits", "cache"}),
        ("tests/fixtures/test_tree_ranges.py::test_clipped[verify_attn_mla]", {"attention"}),
        ("tests/kernels/test_host_shim.py::test_on_the_shim[test_cache.py]", {"cache"}),
        ("tests/kernels/test_nvrtc.py::test_compiles[sm_90-logits_topk_scan-3]", {"logits"}),
        ("tests/tooling/test_build_cache.py::test_a_tree_of_files", set()),
    ],
    ids=range(6),
)
def test_an_id_gives_its_families(test_id, families):
    assert families_of_test(test_id) == families
