"""The user's own command, script or function, which does its own training."""

from typing import Any


def __getattr__(name: str) -> Any:
    """Every process of a run imports this package as it starts, and most need none of these."""
    if name != "KINDS":
        raise AttributeError(name)
    from runner.tasks.command.kinds import CommandTask, FunctionTask, ScriptTask

    return {"command": CommandTask, "script": ScriptTask, "function": FunctionTask}
