"""The Admin service: resources, status, backups and trial calls."""
