from adamite.functional import sgd as sgd
from adamite.optimizers.sgd import SGD as SGD
