"""What has been edited since a trial began, by the key of each arm that it affects."""

from hydra_plugins.seedtrial_sweeper import Sweep
from runner.analysis.errors import InputError
from runner.config.plan import Plan, make_plan, read_config_files
from runner.trial.ledger import Ledger
from runner.trial.pool import Pool
from runner.worker.orders import Check, Failure


def edited_inputs(ledger: Ledger, pool: Pool) -> dict[str, list[str]]:
    """Such as data files, as a worker sees them now."""
    keyed_arms = list(ledger.keyed_arms.values())
    answers = pool.wait(
        pool.launch([Check(keyed.arm, probe=False) for keyed in keyed_arms], workers=1)
    )
    return {
        keyed.key: [now.message]
        if isinstance(now, Failure)
        else now.identity.changes_since(keyed.identity.without_source())
        for keyed, now in zip(keyed_arms, answers, strict=True)
    }


def edited_config(ledger: Ledger, plan: Plan, sweep: Sweep) -> dict[str, list[str]]:
    if read_config_files(sweep) == plan.config_files:
        return {}
    try:
        now = make_plan(sweep).arms
    except InputError:
        now = []
    arms = ledger.keyed_arms.values()
    return {keyed.key: [f"the config of {keyed}"] for keyed in arms if keyed.arm not in now}
