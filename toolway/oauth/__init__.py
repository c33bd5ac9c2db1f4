"""The gateway as an OAuth client, and the credentials that it holds for users."""
