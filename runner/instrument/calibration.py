"""Saving a sample's batches, on which another run calibrates its int8 model."""

from pathlib import Path

from runner.instrument.model_calls import Sample, Wanted

WANTED = Wanted(items=128, methods=False)


def save_batches(path: Path, sample: Sample) -> None:
    import numpy as np

    from runner.analysis.tensors.values import as_array
    from runner.runtimes.exporting import inputs_by_name

    arrays = {}
    for number, call in enumerate((sample.first, *sample.later)):
        module = call.model.get_submodule(call.part)
        inputs = inputs_by_name(module, *call.batch)
        counts = {x.shape[:1] for x in inputs.values()}
        for name, x in inputs.items():
            part = x[: WANTED.items] if x.ndim and len(counts) == 1 else x
            arrays[f"{number} {type(module).__name__} {name}"] = as_array(part)
    np.savez(path, **arrays)  # type: ignore[arg-type]
