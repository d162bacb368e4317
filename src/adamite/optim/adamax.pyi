from adamite.functional import adamax as adamax
from adamite.optimizers.adamax import Adamax as Adamax
