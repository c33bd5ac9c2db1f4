backends:
  - name: files
    command: [npx, -y, "@modelcontextprotocol/server-filesystem", ../rest-api/notes]
    isolation: shared
    include: {names: [read_*, list_*]}
