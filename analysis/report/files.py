"""The files that a verdict is given in."""

import base64
import json
from collections.abc import Sequence
from pathlib import Path

import jinja2

from ..numerics import wording as diff_wording
from ..numerics.difference import Difference
from ..numerics.steps import Ledger
from ..outputs import wording as output_wording
from ..statistics import wording
from . import text
from .findings import MAX_PLOTTED, Findings
from .next_step import NextStep
from .tables import items_csv, scores_csv

_MAX_FAILURES_SHOWN = 50


def render(findings: Findings, pictures: dict[str, bytes] | None = None) -> dict[str, bytes]:
    """Each file's content by its name. Give `pictures` if these findings have been drawn."""
    pictures = pictures or _pictures(findings)
    return {
        "verdict.json": json.dumps(findings.to_dict(), indent=2, allow_nan=False).encode(),
        "scores.csv": scores_csv(findings.rows) if findings.rows else items_csv(findings.evidence),
        "summary.md": text.as_markdown(findings).encode(errors="backslashreplace"),
        "report.html": _page("report.html", pictures, findings=findings),
        **{f"{name}.png": picture for name, picture in pictures.items()},
    }


def _pictures(findings: Findings) -> dict[str, bytes]:
    from . import plots, step_plots  # matplotlib is slow to import

    several = len(findings.evidence) > 1
    drawn = {"forest": plots.forest(findings.comparisons) if several else None}
    for number, found in enumerate(findings.evidence[:MAX_PLOTTED], 1):
        drawn[f"{number}-interval"] = plots.interval(found.comparison)
        drawn[f"{number}-evidence"] = plots.evidence(found)
        drawn[f"{number}-examples"] = plots.examples(found.examples) if found.examples else None
        drawn[f"{number}-diff"] = plots.error(found.diff) if found.diff else None
        if (outputs := found.comparison.outputs) and not outputs.identical:
            drawn[f"{number}-layers"] = plots.by_layer(outputs.layers)
            drawn[f"{number}-items"] = step_plots.items(
                outputs.deployed.shown if outputs.deployed else None
            )
    return {name: picture for name, picture in drawn.items() if picture}


def render_diff(
    found: Difference, ledger: Ledger, title: str, command: str, next_steps: Sequence[NextStep]
) -> dict[str, bytes]:
    """The report of `diff`. The ledger is empty unless two runs were compared in lockstep."""
    from . import plots, step_plots

    if found.steps_compared is None:
        drawn, layers = {"error": plots.error(found)}, None
    else:
        drawn = {"steps": step_plots.steps(ledger), "items": step_plots.items(ledger.items)}
        layers = plots.by_layer(found.layers)
    pictures = {name: picture for name, picture in drawn.items() if picture}
    page = _page(
        "diff.html",
        pictures | ({"layers": layers} if layers else {}),
        diff_wording=diff_wording,
        found=found,
        items=ledger.items,
        title=title,
        command=command,
        next_steps=next_steps,
    )
    return {"report.html": page} | {f"{name}.png": picture for name, picture in pictures.items()}


def _page(template: str, pictures: dict[str, bytes], **values: object) -> bytes:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["figure"] = lambda value, digits=3: (
        "none" if value is None else f"{value:.{digits}g}"
    )
    templates.filters["of_arms"] = diff_wording.in_terms_of_arms
    page = templates.get_template(template).render(
        pictures={name: base64.b64encode(picture).decode() for name, picture in pictures.items()},
        colours=text.COLOURS,
        max_failures=_MAX_FAILURES_SHOWN,
        text=text,
        wording=wording,
        output_wording=output_wording,
        **values,
    )
    return page.encode(errors="backslashreplace")
