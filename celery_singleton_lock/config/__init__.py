"""Parsing and validation of options, settings and keys."""
