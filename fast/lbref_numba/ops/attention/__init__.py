"""Attention in tiles, with memory that is linear in the length, and rotary positions.

kernel     the buffers, and the tasks of each thread
passes     forward and backward
strip      the queries that a pass works on at one time, with their mask, bias and dropout
matrices   the copies and products inside a pass
"""

from . import kernel, rotary

__all__ = ["kernel", "rotary"]
