"""Whitening and eigenproblems on moments: the core that `fit`, `fit_many` and the permutation tests share."""
