"""Captions and questions written by a language model from a record's facts."""
