"""`paracap compare`: runs and other systems' predictions, side by side."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from paracap.cli.options import add_settings, get_given_options, parse_settings
from paracap.config.data import SourceSettings
from paracap.config.evaluation import ComparisonSettings
lazy from paracap.evaluation.comparison import compare_systems
lazy from paracap.reporting.comparison import format_comparison


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("systems", nargs="+", type=Path, help="run directories, or files of predictions")
    parser.add_argument("--data", help="the references; by default the first run's own source")
    parser.add_argument("--format", choices=("markdown", "latex", "csv", "json"), default="markdown")
    add_settings(parser, ComparisonSettings, "What to compare")
    add_settings(parser, SourceSettings, "Reading a source (by default as each run did)")


def run(args: Namespace) -> None:
    settings = parse_settings(args, ComparisonSettings)
    comparison = compare_systems(args.systems, args.data, settings, **get_given_options(args, SourceSettings))
    print(format_comparison(comparison, args.format))
