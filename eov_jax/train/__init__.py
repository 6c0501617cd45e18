"""Training through the two PCMA stages."""
