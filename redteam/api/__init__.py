"""A function for each command, which `redteam` exports. Each imports torch only once it needs to."""
