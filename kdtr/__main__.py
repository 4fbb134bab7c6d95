"""`python -m kdtr`, which also works in a checkout that was never installed."""

from kdtr.cli import main

if __name__ == "__main__":
    main()
