"""The network. One implementation serves training and inference; it does no I/O."""
