from adamite.functional import rprop as rprop
from adamite.optimizers.rprop import Rprop as Rprop
