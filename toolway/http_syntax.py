"""The grammar of RFC 9110 that more than one package checks."""

import re

# A method, or the name of a header or cookie.
HTTP_TOKEN = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
