"""What the kinds of task say about their runs. It is here so that it is in no cache key."""

SHARED_SCORE_FILE = (
    "Runs share task.score_file, so they go one at a time. To use every core, have each write it "
    "under {run_dir}, a new folder for each run."
)
SHARED_FOLDER = (
    "Runs go one at a time, in case they write the same files. If they do not, add workers=N. Or "
    "give your script {run_dir}, a new folder for each run, as its output folder."
)
UNDECLARED_DATA = "its data may have changed; to reuse runs, name the data with task.inputs=GLOB"
TF32 = "TF32 was asked for. On a GPU its rounding is far coarser than most rewrites'."
DETERMINISTIC = (
    "Deterministic mode was asked for. On a GPU it replaces bilinear resizing by other ops."
)
_SAYS_LITTLE = "Then the verdict says little about a model that works."
_HOW_TO_PASS_THE_SEED = {
    "command": "Pass the seed, as in --seed {seed}, and check that the script uses it.",
    "script": "Pass the seed, as in task.args='--seed {seed}'.",
    "function": "Use the seed that it is given.",
}


def fixed_seed(task: str, *, overridden: bool) -> str:
    advice = (
        "It has generators of its own, which task.override_seed leaves alone."
        if overridden
        else "Or add task.override_seed=true, which mixes its seeds with the run's."
    )
    return (
        f"The {task} fixes its own seed: two seeds began from the same weights and batches, or "
        f"gave the very same result. {_HOW_TO_PASS_THE_SEED[task]} {advice}"
    )


def ask_direction(metric: str, *, before_any_run: bool = False) -> str:
    text = f"Is a higher or a lower {metric} better? Add task.direction=max or task.direction=min."
    return f"{text} The first run will be kept." if before_any_run else text


def grounds_for_direction(trend: str | None) -> str:
    return f"it {trend} as the baseline trains" if trend else "its name does not tell"


def own_metric(metric: str) -> str:
    return (
        f"Each arm computed its own {metric}, so this holds only if the change leaves that "
        "computation alone."
    )


def rewrite_may_score(metric: str) -> str:
    return f"The rewrite itself may have computed {metric}, so check it by another metric."


def hardly_learnt(chance: float) -> str:
    return f"The baseline has hardly learnt: a constant answer scores {chance:.2f}. {_SAYS_LITTLE}"


def as_good_as_guessing(metric: str, score: float, classes: int) -> str:
    return (
        f"The baseline may not have learnt anything: its {metric}, {score:.3g}, is no better than "
        f"guessing among {classes} classes. {_SAYS_LITTLE}"
    )


def loss_did_not_fall(first: float, last: float) -> str:
    return (
        f"The baseline may not have learnt anything: its training loss went from {first:.3g} to "
        f"{last:.3g}. {_SAYS_LITTLE}"
    )
