"""How a user connects an account.

1. A call gives the user a sealed link that names their subject and the backend (`links`).
2. In a browser they sign in at the backend's authorization server, or type their secret (`browser`).
3. The credential is handed in, and the link is used up (`handover`).

The browser must be tied to the caller, or a link sent to someone else would hand over that person's account.
A caller who signed in through the gateway must be signed in at the browser too, at every step. For any other
caller the credential stays pending, and the browser shows a code. It is used only once the same subject has
passed that code to `<backend>__connect` (`tool`). Any worker can serve any step.
"""
