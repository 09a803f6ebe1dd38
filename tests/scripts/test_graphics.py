import re
from unittest.mock import patch

import pytest
from matplotlib.backends.backend_agg import RendererAgg
from PIL.ImageDraw import ImageDraw

from scripts.graphics import Canvas, generate_graphic

QUOTATION = re.compile(r'"([^"]*)"')
NUMBER = re.compile(r"\d+(?:[.:]\d+)*")


@pytest.mark.parametrize("seed", range(8))
def test_seed_determines_graphic(seed):
    assert generate_graphic(seed) == generate_graphic(seed) != generate_graphic(seed + 1)


@pytest.mark.parametrize("seed", range(100))
def test_descriptions_match_drawn_text_and_satisfy_limits(seed):
    with (
        patch.object(ImageDraw, "text", autospec=True, side_effect=ImageDraw.text) as pillow_spy,
        patch.object(RendererAgg, "draw_text", autospec=True, side_effect=RendererAgg.draw_text) as agg_spy,
    ):

        def create_canvas(*arguments):
            # Discard the calls of rejected attempts.
            pillow_spy.reset_mock()
            agg_spy.reset_mock()
            return Canvas(*arguments)

        with patch("scripts.graphics.Canvas", create_canvas):
            graphic = generate_graphic(seed)
    drawn_strings = [call.args[2].replace("\n", " ").removeprefix("$ ") for call in pillow_spy.call_args_list]
    drawn_strings += [call.args[4] for call in agg_spy.call_args_list]

    for description in (graphic.paragraph, graphic.alt_text):
        assert set(QUOTATION.findall(description)) <= set(drawn_strings)
        assert set(NUMBER.findall(description)) <= set(NUMBER.findall(" ".join(drawn_strings)))
        assert f'"{graphic.key_text}"' in description if drawn_strings else graphic.key_text == ""
        assert description.endswith(".")
        assert not re.search(r"[:;\n<>|/]|\b(left|right|There is|image)\b", QUOTATION.sub("", description))
    assert 25 <= len(graphic.paragraph.split()) <= 60
    assert 2 <= len(QUOTATION.sub("", graphic.paragraph).split(". ")) <= 4
    assert len(graphic.alt_text) <= 120
    assert ". " not in QUOTATION.sub("", graphic.alt_text)
    assert graphic.image.mode == "RGB"
    assert all(400 <= side <= 1000 for side in graphic.image.size)
