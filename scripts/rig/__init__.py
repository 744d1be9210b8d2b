"""Private servers on loopback, and the means to drive the worker: for the demo, tests and benchmark."""
