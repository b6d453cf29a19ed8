"""Pages are rendered from `templates/`, with every value escaped."""

import os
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


def relative(name: str, source: str) -> str:
    """A picture's path from the folder that holds its data, or from the nearest that holds both."""
    shared = os.path.commonprefix([source.split(os.sep)[:-1], name.split(os.sep)[:-1]])  # noqa: RUF071 (whole names)
    return os.sep.join(name.split(os.sep)[len(shared) :]) if len(shared) > 1 and os.path.isabs(name) else name


def render(template: str, **values: Any) -> str:
    return _templates.get_template(template).render(values)
