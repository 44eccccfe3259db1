"""Fills the pages' templates. Whatever goes into one is escaped."""

from functools import cache
from typing import Any

import jinja2

from meshfold.report.charts import short
from meshfold.report.words import amount


@cache
def _environment() -> jinja2.Environment:
    loader = jinja2.PackageLoader("meshfold.report")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"amount": amount, "duration": lambda seconds: short(seconds, "s"), "short": short}
    environment.filters |= {"percent": lambda share: f"{share:.0%}", "count": lambda number: f"{number:,.0f}"}
    return environment


def fill(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)
