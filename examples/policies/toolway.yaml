backends:
  - name: notes
    openapi: ../rest-api/openapi.json
    urls: [http://127.0.0.1:8000]
identities:
  - {name: ann, groups: [staff], api_key: {file: ~/.config/toolway/ann.key}}
  - {name: bob, groups: [guests], api_key: {file: ~/.config/toolway/bob.key}}
policies:
  - name: staff
    subjects: [group:staff]
    allow: [notes__*]
  - name: guests
    subjects: [group:guests]
    allow: [notes__readNote]
    when: args.noteId == "wifi"
    message: Guests may read only the note wifi.
limits:
  - name: per-caller
    rate: 60/minute
