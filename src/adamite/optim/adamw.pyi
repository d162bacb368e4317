from adamite.functional import adamw as adamw
from adamite.optimizers.adam import AdamW as AdamW
