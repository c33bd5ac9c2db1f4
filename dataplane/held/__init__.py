"""Keeps a large result out of the model's context, and loses none of it.

The pipeline's last step measures a result with `contents`. One that is over its budget goes into the `store`
of the worker that got it, and the model gets what `replies` makes of it: an id, an outline and the first
part. `builtins/held_reader.py` serves every later read, at whichever worker the read arrives.
"""
