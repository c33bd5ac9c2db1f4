"""The `toolway` command."""
