backends:
  - name: notes
    openapi: openapi.json
    urls: [http://127.0.0.1:8000]
    tools:
      listNotes: {name: list_titles, select: "notes[].title"}
