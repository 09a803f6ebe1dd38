"""`paracap study`: train all the recipes of a study, and print its table."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from paracap.cli.options import add_settings
from paracap.cli.train import add_trainer_arguments, get_overrides
from paracap.common.errors import UserError
from paracap.common.files import write_text
from paracap.config.loading import load_recipe
from paracap.config.recipe import GROUPS, MetadataSettings
from paracap.config.study import list_built_in_studies, load_study
from paracap.config.training import OptimizerSettings, PublishingSettings
from paracap.runs.record import Results
lazy from paracap.common.markdown import escape_markdown, format_bullets
lazy from paracap.evaluation.comparison import compare_systems
lazy from paracap.reporting.comparison import format_comparison
lazy from paracap.reporting.learning_curves import compute_curve_points, format_curves_table, plot_curves
lazy from paracap.training.study import StudyRunner


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("study", help=f"{', '.join(list_built_in_studies())}, or a YAML file")
    parser.add_argument("--seeds", default="", help="train each recipe once with each, such as 1,2,3")
    parser.add_argument("--photos", help="training set sizes to train each recipe with, such as 0,50,200")
    parser.epilog = "Each key goes to every recipe, but --output_dir names the directory that holds the runs."
    for title, group in GROUPS.items():
        if group not in (MetadataSettings, PublishingSettings):
            add_settings(parser, group, title)
    add_trainer_arguments(parser)


def run(args: Namespace) -> int:
    config = load_study(args.study, **({"photos": args.photos.split(",")} if args.photos else {}))
    overrides, sources = get_overrides(args), config.recipes
    parent = Path(overrides.pop("output_dir", None) or "runs").expanduser()
    seeds = [OptimizerSettings.parse({"seed": seed}).seed for seed in args.seeds.split(",") if seed]
    recipes = [load_recipe(source, overrides) for source in sources]  # Validate all before training any.
    if len({recipe.name for recipe in recipes}) < len(recipes):
        raise UserError(f"Two recipes of {args.study} have the same name, and would share a run directory.")
    if config.photos and (conflicts := {"max_train_samples", "max_predict_samples"} & overrides.keys()):
        raise UserError(f"A study of the number of photos sets --{min(conflicts)} itself. Leave it out.")

    options = [f"--{key}={getattr(args, key)}" for key in overrides]
    study = StudyRunner(overrides, options, list(dict.fromkeys(seeds)), config.photos, parent)
    for source in sources:
        study.run(source)
    if study.finished and config.photos:
        include_baseline, name = 0 in config.photos, Path(args.study).stem
        print(_report_learning_curves(study.finished, parent, name, untouched=include_baseline))
    elif study.finished:
        print(format_comparison(compare_systems(study.finished, overrides.get("data"))))
    notes = [f"Left out {name}: {reason}" for name, reason in study.skipped.items()]
    if notes := notes + [f"Failed, and not in the table: {directory}" for directory in study.failed]:
        print(format_bullets(map(escape_markdown, notes)))
    return int(bool(study.failed) or len(study.skipped) == len(recipes))


def _report_learning_curves(directories: list[Path], parent: Path, study: str, *, untouched: bool) -> str:
    """Write the plot of the learning curves, and return their table."""
    results = list(map(Results.read, directories))
    points = compute_curve_points(results, untouched=untouched)
    plot = parent / f"{study}-{results[0].data.name}.svg"
    write_text(plot, plot_curves(points))
    return f"{format_curves_table(points)}\n\nPlot: {escape_markdown(str(plot))}"
