from adamite.optimizers.sparse_adam import SparseAdam as SparseAdam
