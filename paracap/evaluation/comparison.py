"""Runs and files of predictions as systems to compare. Runs that differ only in their seed are one system."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import lcm
from pathlib import Path
from typing import Any

import numpy as np

from paracap.common.errors import UserError
from paracap.config.data import SourceSettings
from paracap.config.evaluation import ComparisonSettings, GroundingSettings
from paracap.config.training import OperationSettings
from paracap.data.records import Corpus, Record
from paracap.data.sources import open_corpus
from paracap.evaluation.caption_files import pair_predictions, read_predictions, to_references
from paracap.evaluation.outputs import Assessor, create_outputs
from paracap.metrics.bootstrap import Difference, Measure, compare_measures
from paracap.metrics.labels import GROUNDED, LOWER_IS_BETTER
from paracap.metrics.scoring import Scores
from paracap.runs.record import Run

DATA_HINT = (
    "Give --data the source that it was trained on, or one that `paracap evaluate --record` scored it on."
)


@dataclass(frozen=True)
class PredictionSet:
    """A run, or a file of predictions."""

    path: Path
    captions: dict[str, str]
    run: Run | None = None


@dataclass(frozen=True)
class System:
    name: str
    prediction_sets: list[PredictionSet]
    scores: list[Scores]
    """One for each of `prediction_sets`."""

    def get_measure(self, key: str) -> Measure:
        return _average_measures([one.measures[key] for one in self.scores])

    def get_signed_scores(self, key: str) -> list[float]:
        """Return each prediction set's score, negated where lower is better."""
        sign = -1 if key in LOWER_IS_BETTER else 1
        return [sign * scores.measures[key].compute_score() for scores in self.scores]

    def compare_with(self, other: System, key: str) -> Difference:
        """Compare with `other`. The test swaps outputs between runs, so both are repeated to equal counts."""
        measures_a, measures_b = ([one.measures[key] for one in system.scores] for system in (self, other))
        run_count = lcm(len(measures_a), len(measures_b))
        return compare_measures(
            _average_measures(measures_a * (run_count // len(measures_a))),
            _average_measures(measures_b * (run_count // len(measures_b))),
        )


@dataclass(frozen=True)
class Comparison:
    systems: list[System]
    """In descending order of quality by the first tested metric."""
    tested: list[str]
    images: int
    split: str | None


def compare_systems(
    paths: Sequence[Path],
    data: str | None = None,
    settings: ComparisonSettings | None = None,
    **source_options: Any,
) -> Comparison:
    """`data` holds the references; by default it is the first run's. `source_options` apply to it."""
    settings = settings or ComparisonSettings()
    runs = {path: Run.read(path) for path in paths if not path.is_file()}
    if runs:
        corpus = _open_run_corpus(next(iter(runs.values())), data, source_options)
    elif data:
        corpus = open_corpus(data, SourceSettings.parse(source_options))
    else:
        raise UserError("Files of predictions need their references. Give --data.")
    runs = {path: _select_result(run, corpus, settings.split) for path, run in runs.items()}
    split = next((run.scored.split for run in runs.values()), settings.split)
    records = [r for name, records in corpus.splits.items() if split in (None, name) for r in records]
    prediction_sets = [_read_prediction_set(path, runs.get(path), records, corpus) for path in paths]
    ids = _find_shared_images(prediction_sets, settings.shared)
    records = list({record.id: record for record in records if record.id in ids}.values())
    _check_references(prediction_sets, records, corpus, source_options)

    assessor = Assessor(settings, corpus.instance_files)
    groups = _group_by_config(prediction_sets)
    names = Counter(map(_get_system_name, groups))
    systems = [
        System(
            _get_system_name(group) if names[_get_system_name(group)] == 1 else str(group[0].path),
            group,
            [_score_predictions(prediction_set, records, assessor, settings) for prediction_set in group],
        )
        for group in groups
    ]
    tested = _select_metrics(settings, systems[0].scores[0])
    systems.sort(key=lambda system: -np.mean(system.get_signed_scores(tested[0])))
    return Comparison(systems, tested, len(records), split)


def _select_result(run: Run, corpus: Corpus, split: str | None) -> Run:
    """Select the result on `corpus`, or else the run's own: another copy may have the same references."""
    found = run.select_result(corpus.fingerprint, split) or run
    if split not in (None, found.scored.split):
        raise UserError(
            f"{run.directory} has no result on the {split} split of {corpus.name}. "
            f"`paracap evaluate --split {split} --record` adds one."
        )
    return found


def _read_prediction_set(path: Path, run: Run | None, records: list[Record], corpus: Corpus) -> PredictionSet:
    if run:
        return PredictionSet(path, run.captions, run)
    predictions = read_predictions(path, SourceSettings(), None)
    outputs, _ = pair_predictions(predictions, to_references(records), (path, corpus.name))
    return PredictionSet(path, {output.id: output.text for output in outputs})


def _get_system_name(group: list[PredictionSet]) -> str:
    return group[0].run.recipe.name if group[0].run else group[0].path.stem


def _score_predictions(
    prediction_set: PredictionSet, records: list[Record], assessor: Assessor, settings: ComparisonSettings
) -> Scores:
    """Score `prediction_set`. METEOR is slow, so a run's recorded value is reused for the same images."""
    run = prediction_set.run
    recorded = run.scored.result.scores if run and len(prediction_set.captions) == len(records) else {}
    outputs, images = create_outputs(records, prediction_set.captions), (record.image for record in records)
    scores = assessor(outputs, images, full=not recorded or "meteor" in settings.metrics).scores
    scores.values.update({key: value for key, value in recorded.items() if key not in scores.values})
    return scores


def _select_metrics(settings: ComparisonSettings, scores: Scores) -> list[str]:
    if unknown := [key for key in settings.metrics if key not in scores.measures]:
        raise UserError(f"'{unknown[0]}' cannot be tested here. These can: {', '.join(scores.measures)}.")
    return settings.metrics or ["cider", "bleu4", *(key for key in GROUNDED if key in scores.measures)]


def _find_shared_images(prediction_sets: list[PredictionSet], intersect: bool) -> set[str]:
    first, ids = prediction_sets[0], set(prediction_sets[0].captions)
    for other in prediction_sets:
        splits = {one.run.scored.split for one in (first, other) if one.run}
        if len(splits) > 1 or not (intersect or other.captions.keys() == ids):
            shared = len(ids & other.captions.keys()) * (len(splits) < 2)
            raise _create_not_comparable_error(
                first, other, f"they share {shared:,}", "--shared compares on those. " * (shared > 1)
            )
        ids &= other.captions.keys()
    if len(ids) < 2:
        raise UserError("A comparison resamples images, so it needs runs scored on at least two.")
    return ids


def _check_references(
    prediction_sets: list[PredictionSet],
    records: list[Record],
    corpus: Corpus,
    source_options: Mapping[str, Any],
) -> None:
    """Require equal references. Equal ids are not enough, since two datasets may use the same ids."""
    references, checked = {record.id: record.texts for record in records}, {corpus.fingerprint}
    for prediction_set in prediction_sets:
        if (run := prediction_set.run) and run.fingerprint not in checked:
            own = _open_run_corpus(run, None, source_options).splits[run.results.scored_split]
            if {record.id: record.texts for record in own if record.id in references} != references:
                raise _create_not_comparable_error(
                    prediction_sets[0], prediction_set, "their references differ"
                )
            checked.add(run.results.data.fingerprint)


def _create_not_comparable_error(
    a: PredictionSet, b: PredictionSet, detail: str, hint: str = ""
) -> UserError:
    first, second = (
        f"{one.path} ({len(one.captions):,} {one.run.scored.split if one.run else 'images'})"
        for one in (a, b)
    )
    return UserError(
        f"{first} and {second} were scored on different images: {detail}. They cannot be ranked. "
        f"{hint}`paracap evaluate --record` can score both on one source."
    )


def _open_run_corpus(run: Run, data: str | None, source_options: Mapping[str, Any]) -> Corpus:
    """Open the data with the run's own source settings or, failing that, with those of `evaluate`."""
    source, errors = data or run.recipe.data, []
    as_trained = {**run.recipe.get_values(SourceSettings), **source_options}
    for options in (as_trained, source_options) if run.results.also else (as_trained,):
        try:
            corpus = open_corpus(source, SourceSettings.parse(options))
            if run.select_result(corpus.fingerprint, None):
                return corpus
            errors.append(f"{source} does not hold the data that {run.directory} was scored on. {DATA_HINT}")
        except UserError as error:
            errors.append(f"The references of {run.directory} cannot be read. {DATA_HINT}\n{error}")
    raise UserError(errors[0])


def _get_config_key(run: Run) -> str:
    """Return a key of the run's data and recipe that ignores its seed and its paths."""
    ignored = {"seed", "data", "image_dir", *GroundingSettings.model_fields, *OperationSettings.model_fields}
    return run.results.data.fingerprint + run.recipe.model_dump_json(exclude=ignored)


def _group_by_config(prediction_sets: list[PredictionSet]) -> list[list[PredictionSet]]:
    """Group runs that differ only in their seed. A repeat with the same seed goes into another group."""
    groups: dict[tuple[str, int], list[PredictionSet]] = defaultdict(list)
    repeats: Counter[tuple[str, int]] = Counter()
    for prediction_set in prediction_sets:
        run = prediction_set.run
        config_key, seed = (_get_config_key(run), run.recipe.seed) if run else ("", 0)
        repeats[config_key, seed] += 1
        groups[config_key, repeats[config_key, seed]].append(prediction_set)
    return list(groups.values())


def _average_measures(measures: list[Measure]) -> Measure:
    """Return the mean of `measures`, in which all seeds share each resample of the images."""

    def compute_mean(totals: np.ndarray) -> np.ndarray:
        parts = np.split(totals, len(measures))
        return np.mean([one.formula(part) for one, part in zip(measures, parts, strict=True)], axis=0)

    return Measure(np.hstack([measure.rows for measure in measures]), compute_mean)
