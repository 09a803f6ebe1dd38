"""`paracap publish`: push a finished run's model and card to the Hub."""

from argparse import SUPPRESS, ArgumentParser, Namespace
from pathlib import Path

from paracap.cli.options import parse_settings
from paracap.config.training import PublishingSettings
lazy from paracap.reporting.hub import contents
lazy from paracap.reporting.hub.repository import Repository


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "run", type=Path, help="a finished run's directory, or a recipe with a bundled adapter"
    )
    parser.add_argument("repo_id", help="OWNER/NAME, or NAME under your own account")
    for key in ("hub_private_repo", "hub_reveal_data"):
        text = PublishingSettings.model_fields[key].description
        parser.add_argument(f"--{key}", nargs="?", const="true", default=SUPPRESS, metavar="X", help=text)
    parser.add_argument("--replace", action="store_true", help="delete all other files; history keeps them")


def run(args: Namespace) -> None:
    source, settings = args.run.expanduser(), parse_settings(args, PublishingSettings)
    private, reveal = settings.hub_private_repo, settings.hub_reveal_data
    if adapter_directory := contents.find_bundled_adapter(source):
        files, marker = contents.list_adapter_files(adapter_directory), contents.get_recipe_marker(source)
    else:
        files, marker = contents.list_run_files(source, reveal=reveal), contents.get_run_marker(source)
    repository = Repository(
        source, marker, args.repo_id, private=private, replace=args.replace, reveal=reveal
    )
    print(repository.publish(files))
