"""The general matrix multiplication C = A B under every layer with weights, laid out as in BLIS.

    microkernel     an MR x NR tile of C, which stays in the vector registers while k runs
    macrokernel     the two loops over such tiles, and the epilogue that stores them
    inner_product   the same for a C of only a few columns
    packing         copies A or B into micro-panels, which the microkernel reads from end to end
    prefetch        asks for the next block of A while this one is multiplied
    blocking        the three loops over cache blocks of MC rows, KC steps of k and NC columns
    partition       shares loops out among threads

A and C are scatter matrices, as in TBLIS: entry (i, k) is at ``rows[i] + columns[k]``, two tables of offsets.
So i and k may each run over several axes of any view, such as the windows and the taps of a convolution.
"""
