"""Pages are rendered from `templates/`, with every value escaped."""

from typing import Any

import jinja2

from clipft.reporting.console import escape
from clipft.util.units import format_bytes, format_seconds

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("clipft.reporting"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    finalize=lambda value: escape(value) if type(value) is str else value,  # a macro's markup is a subclass
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters |= {"bytes": format_bytes, "seconds": format_seconds, "thousands": "{:,}".format}


def render(template: str, **values: Any) -> str:
    return _templates.get_template(template).render(values)
