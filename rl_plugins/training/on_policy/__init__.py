"""The base class and the loops of the algorithms that learn from rollouts of the present policy."""
