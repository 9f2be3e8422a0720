"""`python -m aptos`, which is also how torchrun starts it."""

from aptos.cli import cli

if __name__ == "__main__":
    cli(prog_name="aptos")
