def pairwise_sum(terms, add):
    while len(terms) > 1:
        terms = add(terms[::2], terms[1::2])
    return terms[0]


def product_seconds(n, k, m, peak, bandwidth):
    flop, nbytes = 2 * n * k * m, 4 * (n * k + k * m + n * m)
    return max(flop / peak, nbytes / bandwidth)


def variance(x):
    # The two terms agreed in nearly all their digits. After a shift they are small, and one pass still does.
    x = x - x[0]
    return (x * x).mean() - x.mean() ** 2
