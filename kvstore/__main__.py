"""The start of the `kvstore` command."""

import sys

from kvstore.system import signals


def main() -> None:
    if sys.argv[1:2] == ["node"]:
        signals.hold()  # Before the command line is loaded, which takes a while.
    from kvstore import cli

    cli.main()


if __name__ == "__main__":
    main()
