"""The Redis access layer. It contains no other logic."""
