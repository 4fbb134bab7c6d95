name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Restore the tests' builds and the model's weights
        uses: actions/cache@v5
        with:
          path: |
            build/test-cache
            ~/.cache/huggingface
          # Builds are named by content, so an older set is safe to start from.
          key: tests-${{ hashFiles('kdtr/**/*.cu*', 'kdtr/include/*', 'tests/shim/**') }}
          restore-keys: tests-
      - run: .ci/run
        env:
          # The runner has no GPU, and the CUDA build of torch would take gigabytes of its disk.
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
