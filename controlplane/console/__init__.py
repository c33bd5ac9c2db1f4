"""The web console, and the admin methods that it adds: an overview, search as anyone, and trial calls."""
