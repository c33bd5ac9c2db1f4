backends:
  - name: notes
    openapi: ../rest-api/openapi.json
    urls: [http://127.0.0.1:8000]
guards:
  - name: no-addresses
    inspect: [results]
    find: [email]
    action: mask
