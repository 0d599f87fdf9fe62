"""Start-up: check the settings and inputs, plan, and build the objects that a loop is given."""
