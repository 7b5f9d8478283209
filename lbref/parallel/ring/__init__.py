"""Ring attention: the ranks that share a time axis keep their queries, and pass keys and values round.

rule     which pieces of the queries and keys each rank starts with
kernel   a rank's turns, and the messages between them
pairs    one piece of the queries against one piece of the keys
"""

from .kernel import Passing, Ring
from .rule import RingAttention, attention

__all__ = ["Passing", "Ring", "RingAttention", "attention"]
