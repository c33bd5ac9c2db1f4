"""The gateway as its clients' authorization server: the half that browsers and clients talk to.

A worker keeps nothing of a sign-in. What must last from one request to the next travels in a sealed cookie,
or lies with the control plane, so each step may reach another worker.

| Path | Module | Job |
| --- | --- | --- |
| `/oauth/register` | `clients` | gives a client its id |
| `/oauth/authorize` | `consent` | asks the user whether that client may act for them |
| `/oauth/login/<issuer>` | `browsers` | sends the browser to the issuer, and takes it back |
| `/oauth/token`, `/oauth/revoke` | `server` | pass grants to the control plane, which signs the tokens |
"""

from dataplane.http.sign_in.browsers import Browsers, Visit
from dataplane.http.sign_in.service import SignIn

__all__ = ["Browsers", "SignIn", "Visit"]
