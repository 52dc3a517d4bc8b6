"""The user's own script or function, which does its own training."""

from runner.tasks.command.task import FunctionTask, ScriptTask

KINDS = {"script": ScriptTask, "function": FunctionTask}
