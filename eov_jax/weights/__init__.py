"""Model folders, and conversion to and from PyTorch."""
