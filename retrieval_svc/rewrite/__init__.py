"""Query rewriting: words are added to a query, and none is ever taken away.

rules       an admin's patterns
stated      the abbreviations and id shapes that one tool states
lexicon     those, and the nouns, of the whole catalog
shortening  which nouns a short form fits
extracted   the ids and short forms in a query, and their likeliest meanings
proposals   questions to a language model, and its answers
agent       learns further rules with a language model
"""

from retrieval_svc.rewrite.rewriter import Rewriter

__all__ = ["Rewriter"]
