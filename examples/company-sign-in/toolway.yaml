backends:
  - name: notes
    openapi: ../rest-api/openapi.json
    urls: [http://127.0.0.1:8000]
issuers:
  - name: corp
    url: https://id.example.com
    login: {client_id: toolway, client_secret: {env: CORP_SECRET}}
policies:
  - name: staff
    subjects: [group:staff]
    allow: [notes__*]
