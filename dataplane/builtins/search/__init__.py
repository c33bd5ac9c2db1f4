"""`search_tools`.

tool        its arguments and description, and the question to the retrieval service
reply       the hits, and which of them get a whole schema
briefs      one tool in a short and a longer form
signatures  a tool's arguments in one line
overview    a backend's groups of tools
"""
