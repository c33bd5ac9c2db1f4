"""The catalog in the forms that search reads: columns of terms, and vectors."""
