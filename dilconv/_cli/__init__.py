"""The command line."""

import argparse
from collections.abc import Sequence

from dilconv._cli import bench, check, flags, info


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status."""
    parser = argparse.ArgumentParser("python -m dilconv")
    commands = parser.add_subparsers(required=True, dest="command")
    for name, command in (("info", info), ("check", check), ("bench", bench), ("flags", flags)):
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        subparser.set_defaults(run=command.run, parser=subparser)
    bench.add_arguments(commands.choices["bench"])
    args = parser.parse_args(arguments)
    return args.run(args)
