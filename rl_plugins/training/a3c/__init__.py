"""The coordinator and the workers of A3C, and what passes between them."""
