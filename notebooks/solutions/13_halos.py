import numpy as np


def needed_inputs(start, stop, n, k, stride, padding, dilation):
    first = start * stride - padding
    last = (stop - 1) * stride + (k - 1) * dilation - padding
    return max(first, 0), min(last + 1, n)


def wide_halo(comm, block, width):
    n = len(block)

    def overlap(owner, reader):
        """What the reader needs of the owner's block, counted from that block's start."""
        offset = (reader - owner) * n
        return np.arange(max(offset - width, 0), min(offset + n + width, n))

    parts = {peer: block[overlap(comm.rank, peer)] for peer in range(comm.size)}
    requests = [comm.isend(part, peer) for peer, part in parts.items() if len(part)]
    padded = np.zeros(n + 2 * width)
    for peer in range(comm.size):
        if len(cells := overlap(peer, comm.rank)):
            padded[cells + (peer - comm.rank) * n + width] = comm.recv(peer)
    for request in requests:
        request.wait()
    return padded


def halo_backward(comm, dpadded, width):
    dx = dpadded[width:-width].copy()
    # The owner used these entries too, so what comes back is added to its own term.
    if comm.rank > 0:
        dx[:width] += comm.sendrecv(dpadded[:width], comm.rank - 1)
    if comm.rank < comm.size - 1:
        dx[-width:] += comm.sendrecv(dpadded[-width:], comm.rank + 1)
    return dx
