from adamite.functional import adagrad as adagrad
from adamite.optimizers.adagrad import Adagrad as Adagrad
