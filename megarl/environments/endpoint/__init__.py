"""The HTTP endpoint that an agent talks to.

It runs inside the episode's process, which may be another interpreter's, so it needs only Python 3.10's own library.
"""
