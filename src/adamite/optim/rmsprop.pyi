from adamite.functional import rmsprop as rmsprop
from adamite.optimizers.rmsprop import RMSprop as RMSprop
