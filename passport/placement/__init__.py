"""Scheduling decisions, as two state machines with no I/O and no clock.

The graph (`graph.py`) tracks tasks and values, and says when a task is ready. The planner (`planner.py`) says
which ready task goes to which lane, and when. docs/reference/planner.md gives an overview.

Terms used throughout this package:

lane      A worker process that holds one core or one GPU.
pool      All the lanes of one device.
card      A GPU's memory, as a place where a value lies.
ticket    Any hashable that stands for a task.
run       One call to a lane. It carries one task, or a batch of short ones.
sort      A group of queued tasks with the same function and nearly the same size.
cost      A task's expected seconds on a device, copies included.
load      The lane-seconds that a task takes up: its cost, times the lanes that it keeps busy.
price     What a second of a device is worth to the whole queue.
advantage A device has it at a task if load times price is least there, or nearly so.
horizon   The least time in which the whole queue could finish.
reader    A task that takes a given value as an input.
foreseen  Submitted, but still waiting for other tasks.
tail      The length in seconds of the longest path of tasks that wait for a given task.
slack     How much later a task could finish without lengthening the graph.
"""

from passport.placement.planner import Planner
from passport.placement.policy import Candidate, Earliest, Fastest, Policy, Threshold

__all__ = ["Candidate", "Earliest", "Fastest", "Planner", "Policy", "Threshold"]
