from adamite.functional import adadelta as adadelta
from adamite.optimizers.adadelta import Adadelta as Adadelta
