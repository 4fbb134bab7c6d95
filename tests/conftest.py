from families import FAMILIES, families_of_test


def pytest_configure(config):
    for family in FAMILIES:
        config.addinivalue_line("markers", f"{family}: a test of an op of this family")


def pytest_itemcollected(item):
    for family in families_of_test(item.nodeid):
        item.add_marker(family)
