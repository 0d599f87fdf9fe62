"""The code that runs inside a sandbox, where megarl itself is not visible.

These modules are sent through a pipe, so they import each other relatively. They start for every sample, so they avoid
the slower imports, such as `typing`, `json` and `signal`. An Apptainer image may run them on Python 3.8.
"""
