"""The calls that wait for a person.

A request is one record in the store, under a key that stands for all that its approval is bound to. The same
call therefore finds the same record, and any other call finds none. Every change to a record is a
compare-and-swap, so of many workers that claim one approval, only one spends it. A worker sends its call only
after it has heard that it was that one. A crash can thus waste an approval, but cannot use it twice.

`records` keeps the requests, `service` holds the rules for changing them, and `webhook` announces them.
"""
