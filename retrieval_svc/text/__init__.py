"""What search reads of a tool and of a query: words, terms, and a little English grammar."""
