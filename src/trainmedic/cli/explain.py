"""Say why a job ended, from its logs or its run directory."""

import argparse
import sys

from . import output


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sources",
        metavar="SOURCE",
        nargs="+",
        help="a log (it may be compressed), a notebook, a folder of logs, a run directory, "
        "or - for standard input; several are one job",
    )
    output.add_options(parser)


def execute(options: argparse.Namespace) -> int:
    from ..api import explain

    output.check_destinations(options, options.sources)
    report = explain(*options.sources)
    if not output.uses_standard_output(options):
        output.show(report, sys.stdout)
    output.write_files(report, options, sys.stdout)
    return 0 if report.healthy else 1
