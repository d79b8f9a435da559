"""`python -m cd_lightning`."""

from cd_lightning.cli import main

if __name__ == "__main__":
    main()
