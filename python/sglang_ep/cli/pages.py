"""Write an HTML page that has no script and loads nothing."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from sglang_ep.formats.writing import replacing

STYLE: dict[Any, Any] = {"svg.fonttype": "none", "svg.hashsalt": "sglang-ep", "font.size": 9, "axes.edgecolor": "#888"}
WIDTH = 11.5


def write_html(path: Path, template: str, **values: object) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("sglang_ep.cli", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    page = environment.get_template(template).render(values)
    with replacing(path) as file:
        file.write(page.encode(errors="replace"))


def as_url(figure: Figure) -> str:
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
