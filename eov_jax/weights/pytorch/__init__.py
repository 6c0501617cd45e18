"""The PyTorch classes that an export ships."""
