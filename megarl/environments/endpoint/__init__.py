"""The HTTP endpoint that an agent talks to. It runs inside the episode's process."""
