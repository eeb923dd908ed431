"""Detection of env problems that prevent learning, before any training. It does not import torch."""
