import gc

from families import FAMILIES, families_of_test


def pytest_configure(config):
    # At the default threshold, looking for garbage takes over a tenth of the tests' time.
    gc.set_threshold(100_000)
    for family in FAMILIES:
        config.addinivalue_line("markers", f"{family}: a test of an op of this family")


def pytest_itemcollected(item):
    for family in families_of_test(item.nodeid):
        item.add_marker(family)


def pytest_collection_finish():
    # Collection imports torch and transformers, whose objects need not be searched again.
    gc.freeze()
