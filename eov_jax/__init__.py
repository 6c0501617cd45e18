"""Earth-OneVision, a remote-sensing vision-language model, in JAX."""
