"""Settings that make sense only where no arm is trained."""

from runner.analysis.errors import InputError
from runner.config.plan import Plan


def refuse_what_needs_fixed_weights(plan: Plan) -> None:
    for pair in plan.pairs:
        if plan.settings.max_changed is not None and pair.mode.trains_variant:
            raise InputError(
                "max_changed compares predictions on the same weights, and here each arm trains "
                "its own. For a trained model, use seedtrial evaluate."
            )
        trained = (
            (pair.baseline, not pair.mode.is_evaluation),
            (pair.variant, pair.mode.trains_variant),
        )
        for arm, trains in trained:
            arm.task.check_mode(arm.mode)
            if trains and (change := arm.variant.runtime) and not change.can_train:
                other = f", or autocast_{change.runtime}" if "float" in str(change.runtime) else ""
                raise InputError(
                    f"variant={arm.variant.name} runs only a trained model. Use seedtrial "
                    f"evaluate{other}."
                )
