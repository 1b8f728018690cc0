"""`python -m twostroke` is the `twostroke` command."""

from .deploy.cli.main import main

if __name__ == "__main__":
    main()
