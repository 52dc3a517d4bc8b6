"""The wording of the notes that runs make."""

from ..notes import Note

WORDING = {
    # What a rewrite did not reach
    "replacement_never_ran": "{0} was replaced at {1}, but its forward never ran there.",
    "fused_op": (
        "{0} in {1} also computes {2}, and the rewrite does not reach it. Give it a rewrite of "
        "its own."
    ),
    "torchscript_module": "{0} is TorchScript, which no rewrite can reach inside.",
    "torchscript_call": (
        "{0} in {1} is TorchScript, which no rewrite can reach inside. PYTORCH_JIT=0 runs "
        "scripted code as Python."
    ),
    "op_in_graph": (
        "The code also runs a graph or a quantized layer, such as a teacher, that has the original "
        "{0}. No rewrite can reach it there."
    ),
    "method_left_out": (
        "{0} mentions a swapped function, which is left as it is there unless a forward calls "
        "it. If that use is part of the model, move it into a forward."
    ),
    "op_outside_model": (
        "{0} is also called in training outside every module's forward, as in a loss or a "
        "training step. It is not swapped there."
    ),
    "op_between_parts": (
        "{0} is also called between two parts of a model, outside every forward. It is not "
        "swapped there."
    ),
    "op_after_part": (
        "{0} is also called on the output of one of the model's layers, outside every forward. It "
        "is not swapped there, so a score that is computed that way is not the variant's."
    ),
    "op_in_autograd_function": (
        "{0} is swapped in the forward of an autograd.Function in {1}, but not in its backward, "
        "which may still be the original's. To change both, swap the Function's apply."
    ),
    "saved_without_swap": (
        "The code writes its model with {0}, but the rewrite {1} is not part of the module, so "
        "the saved or exported file may hold the original op. For the model that was tested, use "
        "runner.apply(model, variant) or seedtrial port."
    ),
    "other_runtime": (
        "The code also runs a file in another runtime, which it did not export in this run. The "
        "rewrite is not in that file."
    ),
    "not_fired_yet": (
        "The rewrite {0} was not called in {1} steps. Unless it is used later, as in evaluation, "
        "stop now: the trial would be refused."
    ),
    # How the code ran
    "compiled_the_model": "{} calls the model, so the model was compiled, and not all of that.",
    "compile_off": "torch.compile was turned off: it may undo the op under test.",
    "mixed_precision": "The code asks for mixed precision, which may hide the rewrite's effect.",
    "tf32": (
        "The code's convolutions or matrix products run in TF32 on this GPU, which may hide the "
        "rewrite. NVIDIA_TF32_OVERRIDE=0 turns that off."
    ),
    "cuda_graph": (
        "The code captures its model in a CUDA graph. The graph has the change in it, but its "
        "replays are not watched: their calls are not counted, and their outputs are not compared."
    ),
    "one_gpu": "DataParallel was kept to one GPU, so that whole batches could be compared.",
    "another_torch": (
        "The model ran on torch {0}, but the stored runs are known by torch {1}, which the "
        "command imported first. Start the command in the model's own environment."
    ),
    "runtime_gets_layers": (
        "The code runs {0} through a method, so the runtime gets its layers one by one, and what "
        "lies between them runs as it is written."
    ),
    "batches_cut": "{0} takes batches of {1}, so the code's batches were cut or filled up for it.",
    "channels_last": "{0} takes {1} with its channels last, so they were moved there for it.",
    "output_lacking": "{0} has no output for the model's {1}, so the code gets None there.",
    "calibrated_on": "It was calibrated on {0} items of {1}.",
    "calibrated_on_the_test": (
        "It was calibrated on the first {0} test items, which may flatter it; variant.calibration "
        "names a command with others."
    ),
    "other_precision": "{0} computes {1} in {3} on this machine, though the file says {2}.",
    "runtime_unwatched": (
        "The code calls {0} through {1}, whose inputs and outputs cannot be seen. Only the scores "
        "are compared."
    ),
    "untracked_file_read": (
        "The baseline too read {0}, which git does not track. If it is part of the change, git "
        "add it."
    ),
    "items_so_far": "{0}: {1} items so far",
    # How a run diverged
    "weights_not_finite": "It ended on weights that are not finite, such as {0}.",
    "loss_not_finite": "It ended on a loss of {0}.",
    "scored_on_nan": "It was scored on outputs that hold NaN.",
    "ended_on_nan": "It ended on outputs that hold NaN.",
    # How an evaluation draws random numbers
    "draws_initial_weight": "the parameter {0} keeps its random initial value",
    "draws_in_model": "the model draws them, as with dropout left on",
    "draws_outside_model": "as for a shuffle, a sample of items or noise",
    "draws_unseeded": "from a generator that no seed reaches",
    "draws_in_workers": "its data loader's workers do",
    "draws_samples": "it samples",
    # Why a sample of a model's calls is taken to be from code that does not train
    "untrained_at_end": "the code ended without training",
    "untrained_when_sampled": "the code had not trained by then",
    "untrained_at_first_call": "the code had made no optimizer by its first call",
    "untrained_in_time": "the code had not trained {0} s after its first call",
}
"""For each code, a `str.format` template over the note's values."""


NOT_REACHED = {
    "replacement_never_ran": "{0} at {1}",
    "fused_op": "{0} in {1}",
    "torchscript_module": "the TorchScript module {0}",
    "torchscript_call": "the TorchScript {0} in {1}",
    "op_in_graph": "{0} in a graph or a quantized layer that training uses",
    "method_left_out": "the method {0}",
    "op_outside_model": "{0} in training, outside the model",
    "op_in_autograd_function": "the backward pass of an autograd.Function in {1}",
}
"""For a verdict's coverage: where the rewrite was not in force."""
UNSEEN = {
    "op_between_parts": "{0} between two parts of the model, where it is not swapped",
    "op_after_part": "{0} on a layer's output, where it is not swapped",
    "other_runtime": "the file that the code runs in another runtime, which lacks the rewrite",
    "other_precision": "{1} in its own {2}, since {0} computed it in {3}",
}
"""And where the score itself may have been computed without it."""
IN_THE_VERDICT = ("calibrated_on", "calibrated_on_the_test")
"""These are part of its sentence, and no warnings."""


def word(note: Note) -> str:
    """A code that only a later release knows is shown as it is, with its values."""
    if note.code in WORDING:
        return WORDING[note.code].format(*note.values)
    return f"{note.code}: {', '.join(note.values)}" if note.values else note.code


def worded(code: str, *values: object) -> str:
    return word(Note(code, tuple(map(str, values))))
