backends:
  - name: notes
    openapi: ../rest-api/openapi.json
    urls: [http://127.0.0.1:8000]
identities:
  - {name: ann, api_key: {file: ~/.config/toolway/ann.key}}
  - {name: bob, api_key: {file: ~/.config/toolway/bob.key}}
policies:
  - name: bob-reads
    subjects: [identity:bob]
    allow: [notes__*]
approvals:
  - name: payroll
    tools: [notes__readNote]
    when: args.noteId == "payroll"
    by: [identity:ann]
