from adamite.functional import adam as adam
from adamite.optimizers.adam import Adam as Adam
