"""In the worker's main process: start-up, and the tasks that wait for a lock."""
