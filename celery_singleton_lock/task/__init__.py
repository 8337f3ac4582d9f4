"""The task class and the execution of one call, in the sender and in the pool."""
