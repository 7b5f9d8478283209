def topological_order(parents):
    order = []

    def visit(layer):
        if layer not in order:
            for parent in parents[layer]:
                visit(parent)
            order.append(layer)

    for layer in parents:
        visit(layer)
    return order


def peak_bytes(steps, nbytes):
    first = {write: i for i, (_, write) in enumerate(steps)}
    last = {name: i for i, (reads, write) in enumerate(steps) for name in (*reads, write)}
    return max(
        sum(nbytes[name] for name in first if first[name] <= i <= last[name]) for i in range(len(steps))
    )


def backpropagate(slopes):
    *others, loss = slopes
    signals = dict.fromkeys(others, 0.0) | {loss: 1.0}
    for layer in reversed(slopes):
        for parent, slope in slopes[layer].items():
            signals[parent] += slope * signals[layer]  # the bug kept only one child's share
    return signals
