from adamite.functional import nadam as nadam
from adamite.optimizers.nadam import NAdam as NAdam
