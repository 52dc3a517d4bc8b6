"""One outcome from the reports of all a run's processes."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence

from runner.analysis.errors import InputError
from runner.analysis.notes import Note
from runner.analysis.report.run_notes import UNSEEN, worded
from runner.cache.fingerprints import fingerprint
from runner.cache.run_folder import DRAWS, RUNTIME_NOTES, RunFolder, read_lines
from runner.instrument.spec import ITEMS_KEPT, SAMPLES
from runner.store.results import Outcome, Status, Usage
from runner.tasks.command.details import CommandDetails, Observed, ProcessReport, reports_in


def merged(folder: RunFolder) -> Outcome:
    """All that is known before the score has been read."""
    refuse_unreachable(folder)
    reports = reports_in(folder)
    ran = sorted((r for r in reports if r.calls), key=lambda r: (r.rank, r.first_call))
    ranks, world = {r.rank for r in reports}, max((r.world for r in ran), default=0)
    if absent := sorted(set(range(world)) - ranks):
        raise InputError(
            f"Rank {absent[0]} of {world} ran where seedtrial cannot reach it, such as on another "
            "machine, so it was neither seeded nor rewritten. Keep a run on one machine."
        )
    fired: dict[str, Counter[str]] = {}
    for report in reports:
        for rewrite, places in report.fired.items():
            fired.setdefault(rewrite, Counter()).update(places)
    ways = [json.loads(path.read_text() or "[]") for path in folder.files(DRAWS)]
    draws = "; ".join(dict.fromkeys(worded(*way) for way in ways if way)) or None
    seen = _observed(reports, ran).model_copy(update={"draws": draws, "samples": [SAMPLES] in ways})
    # A process that only scores an exported file calls no model.
    noting = [r for r in reports if r.calls or any(note.code in UNSEEN for note in r.notes)]
    on_runtimes = [
        Note(n["code"], tuple(n["values"])) for n in read_lines(folder.path / RUNTIME_NOTES)
    ]
    return Outcome(
        status=Status.FINISHED,
        fired={rewrite: dict(places) for rewrite, places in fired.items()},
        notes=list(
            dict.fromkeys([*(note for report in noting for note in report.notes), *on_runtimes])
        ),
        curve=max((report.loss_curve for report in ran), key=len, default=[]),
        initial_weights=_together(report.initial_weights for report in ran[:1]),
        usage=Usage(
            processes=len(ran),
            peak_bytes=_peak([(r, r.usage.peak_bytes) for r in ran]),
            peak_gpu_bytes=_peak([(r, r.usage.peak_gpu_bytes) for r in ran]),
            overhead_seconds=sum(r.usage.overhead_seconds for r in ran if not r.rank),
        ),
    ).with_details(CommandDetails(observed=seen))


def refuse_unreachable(folder: RunFolder) -> None:
    """A tool that the command calls may have a Python of its own, and that is no matter."""
    path = folder.path / "unreachable"
    if path.exists() and not any(report.calls for report in reports_in(folder)):
        raise InputError(
            f"The command starts a Python in which seedtrial cannot run: "
            f"{path.read_text().splitlines()[0]}. It needs Python 3.10, torch 2.4 and NumPy, or "
            "later versions."
        )


def _observed(reports: Sequence[ProcessReport], ran: Sequence[ProcessReport]) -> Observed:
    loaded = sorted({path for r in reports for path in r.changed_files_loaded})
    if not ran:
        return Observed(changed_files_loaded=loaded)
    return Observed(
        torch=ran[-1].torch,
        random_state=ran[0].random_state,
        start=_together(one.start for one in ran),
        ops=_together(one.ops for one in ran),
        early_weights=_together(one.early_weights for one in ran),
        final_weights=_together(one.final_weights for one in ran),
        trained=any(one.trained for one in ran),
        steps=max(one.steps for one in ran),
        items=sorted({item for one in ran if not one.error for item in one.items})[:ITEMS_KEPT],
        diverged=next((one.diverged for one in ran if one.diverged), None),
        classes=next((one.classes for one in reversed(ran) if one.classes), None),
        rewrite_may_score=any(one.rewrite_may_score for one in ran),
        lines_run=(lines := {key: works for one in ran for key, works in one.lines_run.items()}),
        lines_skipped={
            k: at for one in ran for k, at in one.lines_skipped.items() if k not in lines
        },
        packages={name: version for one in ran for name, version in one.packages.items()},
        compile_calls=ran[0].compile_calls,
        changed_files_loaded=loaded,
        changed_python_files=ran[0].changed_python_files,
        **ran[0].model_extra or {},
    )


def _together(fingerprints: Iterable[str | None]) -> str | None:
    known = sorted(set(filter(None, fingerprints)))
    return fingerprint(known) if len(known) > 1 else next(iter(known), None)


def _peak(sizes: Sequence[tuple[ProcessReport, int]]) -> int:
    """Ranks run at once. The stages of a shell script run one after another."""
    ranks = {report.rank for report, _ in sizes}
    return sum(max(size for report, size in sizes if report.rank == rank) for rank in ranks)
