from adamite.functional import asgd as asgd
from adamite.optimizers.asgd import ASGD as ASGD
