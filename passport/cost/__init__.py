"""What a task will cost on a device. Plain functions of data: no I/O, no clock."""

from passport.cost.curve import Curve
from passport.cost.estimator import Estimator
from passport.cost.matmul import MatmulModel
from passport.cost.profile import Profile, profiles_of
from passport.cost.work import Source, Work

__all__ = ["Curve", "Estimator", "MatmulModel", "Profile", "Source", "Work", "profiles_of"]
