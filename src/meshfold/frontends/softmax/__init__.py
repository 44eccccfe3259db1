"""Online softmax: sums of exponentials that are rescaled as their maximum grows, whose result no block size changes.

    top' = max(top, max(s));    total' = total * exp(top - top') + sum(exp(s - top') * v)

After any number of steps, `total` is the sum of `exp(s - top) * v` over all the lanes so far. Kernels spell this in
many ways. `matching` finds it by the `algebra` of its values, `fusing` joins two loops that are one in all but a mask,
and `rewriting` puts the loop in one form, which is the cheapest.
"""
