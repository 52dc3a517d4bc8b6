"""`diff` for a variant: a class at each place where it fires, and the growth through the model."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from torch import nn

from runner.analysis.coverage import Coverage
from runner.analysis.errors import InputError, NotApplicableError, listed, one_line
from runner.analysis.numerics import layers, progress
from runner.analysis.numerics.call import Call, is_continuous, is_mask
from runner.analysis.numerics.classification import (
    Effort,
    across_modes,
    classify,
    leaving_no_trace,
    with_training_aside,
)
from runner.analysis.numerics.difference import MODES, ROOT, Difference, Kind, Layer, Place, Timing
from runner.analysis.numerics.observe import BUFFER, OUTPUT
from runner.analysis.numerics.pair import Pair
from runner.analysis.numerics.timing import timed
from runner.inspection.call_findings import (
    REAL_ACTIVATIONS,
    CallClassifier,
    Finding,
    PlaceResult,
    by_place,
    combined,
)
from runner.inspection.questions import DiffOptions, DiffQuestion
from runner.inspection.sites import ArmModel, Site
from runner.instrument.model_calls import ModelCall, Sample
from runner.rewriting.rewrite import Rewrite, never_fired

REPLAYS = "the replays of a CUDA graph"


@leaving_no_trace()
def variant_diff(sample: Sample, question: DiffQuestion) -> Difference:
    modes, only_infers = modes_for(sample, question.options)
    passes = _Passes(sample, question, modes, only_infers=only_infers)
    for number, call in enumerate(_calls(sample, modes, only_infers=only_infers), 1):
        progress.doing(f"Forward pass {number} of both arms")
        passes.run(call, is_first=call.batch is sample.batch)
    passes.refuse_idle_rewrites()
    placed = [*by_place(passes.findings), *_by_settings(sample, modes)]
    if not placed and "variant.runtime" in question.also_changes:
        raise InputError(
            "For this runtime, use seedtrial evaluate, which gives the error by layer."
        )
    if not placed:
        raise InputError(
            next(iter(passes.classifier.not_compared), None)
            or "The variant leaves the model's forward as it is, so only a trial can judge it."
        )
    found = layers.with_layers(combined(placed), passes.layers)
    if only_infers:
        training = by_place(
            CallClassifier(Effort(probes=False)).classify_all(passes.as_if_training())
        )
        why = str(sample.never_trained)
        found = with_training_aside(found, combined(training) if training else found, why)
    left_out = [*found.not_covered, *(f"{mode} mode" for mode in MODES if mode not in modes)]
    trains = question.trains and not sample.never_trained
    left_out += ["later steps of training"] if trains else []
    calls = f"{len(passes.findings)} calls at {len(placed)} places"
    found = replace(
        found,
        notes=(*found.notes, *passes.missed),
        covered=(calls, *found.covered) if len(passes.findings) > 1 else found.covered,
        timings=() if question.options.brief else times(passes.largest.values()),
        trains=trains and not question.baseline,
        scope=f"{sample.coverage.covered[0]}, and the probes made from those inputs",
    )
    unseen = [*passes.classifier.not_compared][:2] + passes.failed[:1]
    return of_the_sample(found, sample, question).covering(
        Coverage((), tuple(left_out), tuple(unseen))
    )


def of_the_sample(found: Difference, sample: Sample, question: DiffQuestion) -> Difference:
    """With what the sample covers, and the changes that no call of a model can show."""
    settings = [key for key in question.also_changes if not key.startswith("model.")]
    unseen = (f"the change to {listed(settings, 3)}",) if settings else ()
    found = replace(found, also_changes=question.also_changes)
    found = found.covering(sample.coverage + Coverage(unseen=unseen))
    if not sample.is_replayed:
        return found
    proviso = "That is from the warm-up for a CUDA graph, which may not have real inputs."
    return replace(
        found.covering(Coverage(left_out=(REPLAYS,))),
        notes=tuple(note for note in found.notes if REAL_ACTIVATIONS not in note),
        provisos=(*found.provisos, proviso),
    )


def modes_for(sample: Sample, options: DiffOptions) -> tuple[Sequence[str], bool]:
    """The modes that decide the class, and whether that is because the code only infers."""
    in_eval = not any(call.training for call in (sample.first, *sample.later))
    only_infers = options.modes is None and in_eval and bool(sample.never_trained)
    return ("eval",) if only_infers else options.modes or MODES, only_infers


def effort_for(options: DiffOptions, modes: Sequence[str], *, twice: bool) -> Effort:
    shapes = not (options.brief or options.fixed_shapes)
    return Effort(
        other_shapes="hazard" if shapes else None,
        warm="train" in modes,
        trains="train" in modes,
        differentiates_twice=twice,
    )


def times(sites: Iterable[Site]) -> tuple[Timing, ...]:
    found = []
    for site in sites:
        if timing := (site.bare and timed(site.bare, site.call)) or timed(site.pair, site.call):
            found.append(replace(timing, place=site.place))
    return tuple(found)


def _calls(sample: Sample, modes: Sequence[str], *, only_infers: bool) -> Iterator[ModelCall]:
    """Evaluation follows training, so that it uses the statistics that training kept."""
    models: set[nn.Module] = set()
    for call in (sample.first, *sample.later):
        own = "train" if call.training else "eval"
        is_new = call.model not in models
        models.add(call.model)
        for mode in modes if is_new or own not in modes else [own]:
            gradients = call.gradients or (is_new and not only_infers)
            yield replace(call, training=mode == "train", gradients=gradients)


class _Passes:
    """Both arms on each call of a model."""

    def __init__(
        self, sample: Sample, question: DiffQuestion, modes: Sequence[str], *, only_infers: bool
    ) -> None:
        self._sample, self._question, self._only_infers = sample, question, only_infers
        self._arms: dict[nn.Module, tuple[ArmModel, ArmModel]] = {}
        self._kinds: dict[object, Site] = {}
        effort = effort_for(question.options, modes, twice=sample.differentiates_twice)
        self.classifier = CallClassifier(effort)
        self.findings: list[Finding] = []
        self.layers: list[Sequence[Layer]] = []
        self.largest: dict[Rewrite, Site] = {}
        self.failed: list[str] = []

    def run(self, call: ModelCall, *, is_first: bool) -> None:
        model, question = call.model, self._question
        if model not in self._arms:
            other = self._sample.variant if model is self._sample.baseline else model
            self._arms[model] = (
                ArmModel(model, question.baseline),
                ArmModel(other, question.variant),
            )
        how = {"differentiated": call.gradients and not self._only_infers}
        try:
            old = self._arms[model][0].forward(call, **how)
        except Exception as error:
            if is_first:
                raise
            self.failed.append(f"a later call, which could not be repeated ({one_line(error)})")
            return
        new = self._arms[model][1].forward(call, **how)
        self.layers.append(layers.errors(old.layers, new.layers))
        sites = list(_between(old.sites, new.sites))
        if model is not self._sample.baseline:
            sites = [replace(s, place=_within(type(model).__name__, s.place)) for s in sites]
        self.findings += self.classifier.classify_all(sites)
        for site in sites:
            if self._only_infers:
                self._kinds.setdefault(
                    (site.rewrite, site.options, type(site.pair.reference)), site
                )
            if site.call.size > self.largest.setdefault(site.rewrite, site).call.size:
                self.largest[site.rewrite] = site

    def as_if_training(self) -> list[Site]:
        """A call of each kind, in train mode and with gradients."""
        sites = []
        for site in self._kinds.values():
            floats = tuple(is_continuous(x) and not is_mask(x) for x in site.call.inputs)
            own = zip(floats, site.call.names, strict=True)
            wanted = tuple(real and not name.startswith(BUFFER) for real, name in own)
            call = replace(site.call, mode="train", gradients="some", differentiable=wanted)
            sites.append(replace(site, call=call))
        return sites

    @property
    def missed(self) -> list[str]:
        return list(dict.fromkeys(t for _, new in self._arms.values() for t in new.swaps.missed))

    def refuse_idle_rewrites(self) -> None:
        for arms in zip(*self._arms.values(), strict=True):
            for same in zip(*(arm.swaps.all for arm in arms), strict=True):
                if any(+swap.fired for swap in same):
                    continue
                if same[0].is_loss or same[0].is_python:
                    raise NotApplicableError(
                        f"The rewrite {same[0].rewrite} never fires in the model's forward, which "
                        "is all that diff looks at. If it acts outside it, as a loss does, add "
                        "--whole-run, or compare the two forms in a pair file."
                    )
                missed = [text for arm in arms for text in arm.swaps.missed]
                raise NotApplicableError(never_fired({same[0].rewrite.label: {}}, missed))


def _between(old: Sequence[Site], new: Sequence[Site]) -> Iterator[Site]:
    """Where the baseline has rewrites too, what it computes is the reference."""

    def keyed(sites: Sequence[Site]) -> dict[object, Site]:
        counts = Counter[tuple[str, str]]()
        found: dict[object, Site] = {}
        for site in sites:
            counts[key := (site.place, site.rewrite.target)] += 1
            found[key, counts[key]] = site
        return found

    befores, afters = keyed(old), keyed(new)
    for key, site in (befores | afters).items():
        before, after = befores.get(key), afters.get(key)
        if not before:
            yield site
        elif not (after and before.rewrite.replacement == after.rewrite.replacement):
            candidate = after.pair.candidate if after else before.pair.reference
            yield replace(site, pair=Pair(before.pair.candidate, candidate), bare=None)


def _within(model: str, place: str) -> str:
    return model if place == ROOT else f"{model}.{place}"


def _by_settings(sample: Sample, modes: Sequence[str]) -> Iterator[PlaceResult]:
    if sample.baseline is not sample.variant:
        pair, call = Pair(sample.baseline, sample.variant), Call.of(*sample.batch)
        effort = Effort(probes=False, warm="train" in modes)
        whole = across_modes({m: classify(pair, replace(call, mode=m), effort) for m in modes})
        sizes = [m.relative for m in whole.measurements if m.quantity.startswith(OUTPUT)]
        size = None if None in sizes else max(filter(None, sizes), default=0)
        if whole.kind is not Kind.IDENTICAL:
            yield Place(ROOT, "its settings", whole.kind, whole.cause, False, size), whole
