"""How the commands show resources, status, changes and explanations."""
