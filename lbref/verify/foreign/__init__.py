"""PyTorch, JAX and NumPy callables as ops, so that the same checks apply to them."""
