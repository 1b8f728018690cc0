"""`python -m twostroke` is the `twostroke` command."""

from .deploy.cli import main

if __name__ == "__main__":
    main()
