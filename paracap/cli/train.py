"""`paracap train`: check the recipe, then run the training script, once for each GPU."""

import runpy
from argparse import SUPPRESS, ArgumentParser, Namespace
from typing import Any

from paracap.cli.launching import use_every_gpu
from paracap.cli.options import add_settings, get_given_options
from paracap.cli.shell import parse_arguments
from paracap.common.locations import get_bundled_path
from paracap.config.loading import load_recipe
from paracap.config.recipe import GROUPS, Recipe
from paracap.config.syntax import parse_yaml
from paracap.config.trainer_arguments import TRAINER_KEYS


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("recipe", help="a name from `paracap recipes`, or a YAML file")
    for title, group in GROUPS.items():
        add_settings(parser, group, title)
    add_trainer_arguments(parser)


def add_trainer_arguments(parser: ArgumentParser) -> None:
    """Add the other keys of `Seq2SeqTrainingArguments`, which `load_recipe` translates or refuses."""
    for key in sorted(TRAINER_KEYS):
        parser.add_argument(f"--{key}", default=SUPPRESS, nargs="?", const="true", help=SUPPRESS)


def get_overrides(args: Namespace) -> dict[str, Any]:
    """Return the recipe keys that were given on the command line."""
    trainer_values = {
        key: parse_yaml(text, f"--{key}") for key, text in vars(args).items() if key in TRAINER_KEYS
    }
    return get_given_options(args, Recipe) | trainer_values


def parse_recipe(argv: list[str]) -> Recipe:
    parser = ArgumentParser(description="Train a captioning recipe.", allow_abbrev=False)
    add_arguments(parser)
    args = parse_arguments(parser, argv)
    return load_recipe(args.recipe, get_overrides(args))


def run(args: Namespace) -> None:
    parse_recipe(args.argv)  # An invalid recipe is reported before torch is imported.
    script = str(get_bundled_path("run_captioning.py"))
    use_every_gpu([script, *args.argv])
    runpy.run_path(script)["main"](args.argv)
