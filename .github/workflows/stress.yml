# The tests draw a few random inputs from fixed seeds. This draws many, from a new seed each night.
name: Stress

on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:
    inputs:
      seed:
        description: The seed of a sweep to repeat. Leave it empty for a new one.

permissions:
  contents: read

env:
  SEED: ${{ inputs.seed || github.run_id }}

jobs:
  stress:
    runs-on: ubuntu-24.04
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: pip install .
      - name: Check the example port and every mutant on the whole suite
        run: |
          kdtr check --impl examples/python/port.py --require exact
          kdtr mutants --index
          kdtr mutants --quick
      - name: Stress the example port with seed ${{ env.SEED }}
        # Shorter than the job's limit, so that failures found before a hang are still kept.
        timeout-minutes: 170
        run: >-
          kdtr stress --impl examples/python/port.py --require exact --examples 5000
          --seed "$SEED" --timeout 600 --save kdtr-failures --json stress.json
      - name: Keep the failures as goldens
        if: failure()
        uses: actions/upload-artifact@v6
        with:
          name: kdtr-failures-${{ env.SEED }}
          path: |
            kdtr-failures
            stress.json

  kernels:
    runs-on: ubuntu-24.04
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: pip install --editable '.[dev]'
      - name: Stress the kernels on the host shim with seed ${{ env.SEED }}
        timeout-minutes: 220
        # The shim runs one thread at a time, so the trees are kept small.
        run: >-
          python tests/host_shim.py -m kdtr stress --examples 100 --limit N=70
          --seed "$SEED" --timeout 1800 --save kdtr-failures --json stress.json
      - name: Keep the failures as goldens
        if: failure()
        uses: actions/upload-artifact@v6
        with:
          name: kdtr-kernel-failures-${{ env.SEED }}
          path: |
            kdtr-failures
            stress.json
