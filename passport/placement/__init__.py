"""Which task goes to which lane, and when. A pure state machine: no I/O, no clock."""

from passport.placement.planner import Planner
from passport.placement.policy import Candidate, Earliest, Fastest, Policy, Threshold

__all__ = ["Candidate", "Earliest", "Fastest", "Planner", "Policy", "Threshold"]
