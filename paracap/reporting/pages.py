"""HTML pages from the templates in this directory. Every value is escaped."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from paracap.metrics.labels import LABELS, format_interval, format_score


def render_page(template: str, **values: Any) -> str:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"figure": format_score, "span": format_interval, "count": "{:,}".format}
    return environment.get_template(f"{template}.html.jinja").render(values, LABELS=LABELS)
