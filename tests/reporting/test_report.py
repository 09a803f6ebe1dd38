import json
import shutil
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from paracap.config.loading import load_recipe
from paracap.data.images import read_image_bytes
from paracap.data.records import Record, Stream
from paracap.reporting.plots import plot_lines
from paracap.reporting.report import write_report
from paracap.runs.record import Results
from paracap.training.plan import make_plan
from tests import tiny

MARKUP = '=<script>window.ran = 1</script> | "><img src=x onerror="window.ran = 1">'


@pytest.fixture
def plan(trained, tmp_path):
    shutil.copytree(trained.run, tmp_path / "run")
    return make_plan(load_recipe(str(trained.recipe), {"output_dir": str(tmp_path / "run")}))


def with_test_split(plan, records):
    corpus = replace(plan.corpus, splits={"test": records})
    return replace(plan, corpus=corpus, scorings=[replace(plan.scorings[0], corpus=corpus)])


class Shard(Stream):
    def __init__(self, records):
        self.records = records

    def __len__(self):
        return len(self.records)

    def __iter__(self):
        return iter(self.records)

    iter_shuffled = None


def test_the_report_is_self_contained_and_keeps_text_as_text(plan, page, fits_a_phone):
    predictions = json.loads((plan.output_directory / "predictions-test.json").read_text())
    predictions[2] = {"image_id": MARKUP, "caption": MARKUP}
    (plan.output_directory / "predictions-test.json").write_text(json.dumps(predictions))
    records = list(plan.corpus.splits["test"])
    records[2] = replace(records[2], id=MARKUP, texts=(f'"><script>{"x" * 200}',))
    results = Results.read(plan.output_directory)
    results.data.dataset = "stanford-paragraphs"
    results.write(plan.output_directory)
    report = write_report(with_test_split(plan, records))

    page.goto(report.as_uri())

    assert page.requested == [report.as_uri()]
    assert page.locator("script, [onerror]").count() == 0
    assert page.locator("h2:text('Worst') + div figure p").first.inner_text() == MARKUP
    assert page.locator("h2:text('Best') + div figure p").first.inner_text() in tiny.TEXTS.values()
    assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [48] * 9
    test = json.loads((plan.output_directory / "results.json").read_text())["test"]
    low, high = test["intervals"]["cider"]
    assert page.locator(".ours td").first.inner_text() == f"{test['cider']:.1f}\n{low:.1f} to {high:.1f}"
    others = page.locator("tr", has_text="Krause").inner_text()
    assert "13.52" in others and "Published by others" in others
    assert page.get_by_text("Krause et al. 2017: read in README").is_visible()
    assert page.locator("h2:text('Does it look') + p b").inner_text() == "Yes."
    assert {"Training", "Validation"} <= set(
        page.get_by_role("img", name="Loss against Step").text_content().split()
    )
    assert fits_a_phone()
    boxes = [cell.bounding_box() for cell in page.locator(".ours > *").all()]
    assert len(boxes) == 9 and all(box["x"] + box["width"] <= 360 for box in boxes)


def test_a_stream_with_an_unreadable_photo_still_gets_its_gallery(plan):
    records = [Record(r.id, read_image_bytes(r.image), r.texts) for r in plan.corpus.splits["test"]]
    records[0] = replace(records[0], image=b"damaged")
    html = write_report(with_test_split(plan, Shard(records))).read_text()
    lost = html.count("could not be read")
    assert lost > 0 and html.count("data:image/jpeg") == 9 - lost
    assert "Published by others" not in html


def get_labels(points, name="curve"):
    svg = ElementTree.fromstring(plot_lines({name: points}, x_label="&", y_label="y"))
    return {text.text for text in svg.iterfind(".//{*}text")}


def test_the_axes_span_the_points_and_labels_stay_text():
    assert {"<a>", "&", "0", "10", "20"} <= get_labels([(0, 10), (5, 15), (10, 20)], "<a>")


@pytest.mark.parametrize(
    "values", [[0.0], [1.3e-15, 2e-11], [1000.0, 999.9999999999], [1.0, float("nan")], [float("inf")]]
)
def test_flat_or_broken_curves_get_plain_axes(values):
    ticks = get_labels(list(enumerate(values))) - {"curve", "&", "y"}
    assert ticks and all(len(tick) < 7 and "e" not in tick for tick in ticks)
