"""Forward pass, backward pass and optimiser step, on the compiled, the image or the torch route."""
