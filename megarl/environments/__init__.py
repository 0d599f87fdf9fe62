"""Users' multi-turn code: tools, environments and agents, each episode's in a process of its own."""
