"""The command line: arguments, progress bars and messages. PyTorch loads only once a command runs."""

from advmint.cli.commands import app


def main() -> None:
    app(prog_name="advmint")
