"""What becomes model input: tokens, patches and positions."""
