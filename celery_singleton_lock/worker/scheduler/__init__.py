"""The only writer of the state of a worker's locked tasks. It has no I/O, lock or clock.

`Scheduler.handle_event` turns each event into commands. docs/how-it-works.md has the state diagram.
"""
