from adamite.functional import radam as radam
from adamite.optimizers.radam import RAdam as RAdam
