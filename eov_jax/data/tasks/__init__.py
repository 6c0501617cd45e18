"""Questions and answers derived from facts."""
