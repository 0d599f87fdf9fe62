"""Whether a job fits, and with which settings."""
