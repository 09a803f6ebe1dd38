import pytest

from paracap.metrics.evaluate_metric import CaptionMetric
from paracap.metrics.scoring import score


@pytest.fixture
def metric(tmp_path):
    return CaptionMetric(cache_dir=str(tmp_path))


def test_batches_are_scored_as_one_corpus(metric, corpus, without_java):
    predictions, references = corpus(0)
    for start in range(0, len(predictions), 7):
        metric.add_batch(predictions=predictions[start : start + 7], references=references[start : start + 7])
    assert metric.compute() == score(predictions, references).values


def test_takes_one_plain_reference_for_each_image(metric):
    values = metric.compute(predictions=["a dog", "a cat"], references=["A dog.", "A cow."], full=False)
    assert values["bleu1"] == pytest.approx(75)
