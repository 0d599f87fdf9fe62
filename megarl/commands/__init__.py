"""The subcommands of `megarl`. Each imports the heavy libraries only after its flags are read."""
