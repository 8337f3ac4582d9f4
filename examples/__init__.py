"""Small apps that use the lock. `make demo` runs two of them."""
