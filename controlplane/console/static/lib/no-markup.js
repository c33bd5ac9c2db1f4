// As Vue loads, it asks the browser for the right to turn strings into markup. The content security policy
// refuses that and logs an error. Vue does not ask if it cannot find the API, and the policy holds all the same.

Object.defineProperty(window, "trustedTypes", { value: undefined });
