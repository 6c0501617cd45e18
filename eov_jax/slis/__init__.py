"""SLIS: geometry as tokens. NumPy and relative imports only, since exports ship these files."""
