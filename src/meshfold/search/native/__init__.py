"""The search on a processor: the same folds, families and ranking, with a model of caches, and the clock as judge."""
