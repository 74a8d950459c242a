"""Two pure state machines, with no I/O and no clock: the graph of tasks and values, and the planner, which
says which ready task goes to which lane, and when."""

from passport.placement.planner import Planner
from passport.placement.policy import Candidate, Earliest, Fastest, Policy, Threshold

__all__ = ["Candidate", "Earliest", "Fastest", "Planner", "Policy", "Threshold"]
